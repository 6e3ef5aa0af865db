//! What can be set, and how the builder, the environment and the defaults combine.

mod enums;
mod names;
mod place;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use rma_core::error::{Result, invalid};
use rma_core::lane::MOST_LANES;
use rma_core::transport::MOST_RAILS;
use rma_core::wire::MAX_EAGER;
use rma_fabric::Wishes;
use rma_os::parse;
use rma_os::typed;

use crate::memory::default_heap_limit;
use enums::{ENCRYPTIONS, FITS, MODES, PLACES, POLICIES, TRANSPORTS};
pub use enums::{Encryption, Fit, LanePolicy, ProgressMode, ProgressPlace, Transport};
pub(crate) use place::Place;

/// What the program chose. The rest comes from the environment, and then from the defaults.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    pub(crate) transport: Option<Transport>,
    pub(crate) encryption: Option<Encryption>,
    pub(crate) advertised: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) mode: Option<ProgressMode>,
    pub(crate) place: Option<ProgressPlace>,
    pub(crate) spin: Option<Duration>,
    pub(crate) heap_limit: Option<usize>,
    pub(crate) eager_limit: Option<usize>,
    pub(crate) offload_threshold: Option<usize>,
    pub(crate) queue_limit: Option<usize>,
    pub(crate) coalesces: Option<bool>,
    pub(crate) lane_policy: Option<LanePolicy>,
    pub(crate) lane_limit: Option<usize>,
    pub(crate) fabric: Wishes,
    pub(crate) host_id: Option<String>,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) fit: Option<Fit>,
    pub(crate) peer_quota: Option<usize>,
    pub(crate) connection_limit: Option<usize>,
    pub(crate) call_limit: Option<usize>,
    pub(crate) call_concurrency: Option<usize>,
    pub(crate) stall_warn: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) transport: Transport,
    pub(crate) encryption: Encryption,
    /// What listeners give as their place. Port 0 stands for the one that is bound.
    pub(crate) advertised: Option<Place>,
    /// Where a rank listens for TCP. Port 0 is any.
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) mode: ProgressMode,
    pub(crate) place: ProgressPlace,
    pub(crate) spin: Duration,
    pub(crate) heap_limit: usize,
    /// Nobody has set it, so bootstrap divides it among the ranks of the host.
    pub(crate) is_heap_limit_default: bool,
    pub(crate) eager_limit: usize,
    pub(crate) offload_threshold: usize,
    pub(crate) queue_limit: usize,
    pub(crate) coalesces: bool,
    pub(crate) lane_policy: LanePolicy,
    pub(crate) lane_limit: usize,
    pub(crate) fabric: Wishes,
    pub(crate) host_id: Option<String>,
    pub(crate) peer_timeout: Duration,
    pub(crate) fit: Fit,
    pub(crate) peer_quota: Option<usize>,
    pub(crate) connection_limit: usize,
    pub(crate) call_limit: usize,
    pub(crate) call_concurrency: usize,
    pub(crate) stall_warn: Option<Duration>,
}

impl Settings {
    /// The name by which this host is known to the other ranks.
    pub(crate) fn host_name(&self) -> String {
        self.host_id
            .clone()
            .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into())
    }

    /// Whether anything will wait on a provider's fd.
    pub(crate) fn may_sleep(&self) -> bool {
        self.mode != ProgressMode::Poll && self.place != ProgressPlace::Manual
    }
}

const SWITCH: [(&str, bool); 8] = [
    ("on", true),
    ("off", false),
    ("true", true),
    ("false", false),
    ("yes", true),
    ("no", false),
    ("1", true),
    ("0", false),
];
/// A lane over sockets or rxm takes tens of megabytes, and one progress task serves them all at the target.
const SCALABLE_LANES: usize = 4;

impl Choices {
    pub(crate) fn resolve(&self) -> Result<Settings> {
        names::warn_of_unknown();
        self.resolve_in(&|name| std::env::var_os(name))
    }

    pub(crate) fn resolve_in(&self, env: &dyn Fn(&str) -> Option<OsString>) -> Result<Settings> {
        let bounded =
            |chosen, name, parse: fn(&str) -> parse::Parsed<usize>, least: usize, most: usize| {
                match setting(env, chosen, name, parse)? {
                    Some(value) if value < least => {
                        Err(invalid(format!("{name} is {value}, but must be at least {least}")))
                    }
                    Some(value) if value > most => {
                        Err(invalid(format!("{name} is {value}, but can be at most {most}")))
                    }
                    value => Ok(value),
                }
            };
        let spin = setting(env, self.spin, "RMA_SPIN", parse::duration)?
            .unwrap_or(Duration::from_micros(200));
        if spin > Duration::from_secs(3600) {
            return Err(invalid(format!(
                "RMA_SPIN is {spin:?}, but can be at most 3600s; to never sleep, poll"
            )));
        }
        let peer_timeout = setting(env, self.peer_timeout, "RMA_PEER_TIMEOUT", parse::duration)?
            .unwrap_or(Duration::from_secs(10));
        // The kernel's keep-alive counts in whole seconds, and needs two probes.
        if !(2..=86_400).contains(&peer_timeout.as_secs()) {
            return Err(invalid(format!(
                "RMA_PEER_TIMEOUT is {peer_timeout:?}, but must be from 2s to 24h"
            )));
        }
        let stall_warn = setting(env, self.stall_warn, "RMA_STALL_WARN", |text| {
            let is_off = parse::choice(text, &SWITCH) == Ok(false);
            if is_off { Ok(Duration::ZERO) } else { parse::duration(text) }
        })?
        .filter(|time| !time.is_zero());
        if let Some(time) = stall_warn.filter(|&time| time < Duration::from_millis(10)) {
            return Err(invalid(format!(
                "RMA_STALL_WARN is {time:?}, but must be at least 10ms, or 0 for never"
            )));
        }
        let lane_policy = choice(env, self.lane_policy, "RMA_LANE_POLICY", &POLICIES)?;
        let lane_limit = bounded(self.lane_limit, "RMA_LANE_LIMIT", parse::count, 1, MOST_LANES)?;
        let heap_limit =
            bounded(self.heap_limit, "RMA_HEAP_LIMIT", parse::size, 64 << 10, usize::MAX)?;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let fabric = self.fabric.or_from(env);
        let host_id = setting(env, self.host_id.clone(), "RMA_HOST_ID", |text| Ok(text.into()))?;
        check_visible("RMA_HOST_ID", host_id.as_deref())?;
        check_visible("RMA_PROVIDER", fabric.provider.as_deref())?;
        check_visible("RMA_INTERFACE", fabric.interface.as_deref())?;
        fabric.interface.as_deref().map_or(Ok(()), check_rails)?;
        check_visible("RMA_LIBFABRIC", fabric.library.as_deref().and_then(Path::to_str))?;
        let transport = choice(env, self.transport, "RMA_TRANSPORT", &TRANSPORTS)?;
        let encryption = choice(env, self.encryption, "RMA_ENCRYPTION", &ENCRYPTIONS)?;
        let asks_for_fabric = transport == Transport::Fabric
            || (transport == Transport::Auto && fabric.provider.is_some());
        if encryption == Encryption::On && asks_for_fabric {
            return Err(invalid(
                "RMA_ENCRYPTION is on, but RMA_TRANSPORT or RMA_PROVIDER asks for libfabric, which is not encrypted",
            ));
        }
        // What the program has chosen is checked as the variable is.
        let chosen = |text: Option<String>| {
            move |name: &str| text.clone().map(Into::into).or_else(|| env(name))
        };
        let ports = self.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()));
        Ok(Settings {
            transport,
            encryption,
            advertised: setting(
                &chosen(self.advertised.clone()),
                None,
                "RMA_ADVERTISE",
                Place::parse_advertised,
            )?,
            ports: setting(&chosen(ports), None, "RMA_PORTS", parse::ports)?.unwrap_or(0..=0),
            lane_policy,
            lane_limit: match lane_policy {
                LanePolicy::Shared => 1,
                LanePolicy::Scalable => lane_limit.unwrap_or_else(|| cores().min(SCALABLE_LANES)),
                LanePolicy::Dedicated => lane_limit.unwrap_or(MOST_LANES),
            },
            coalesces: setting(env, self.coalesces, "RMA_COALESCING", |text| {
                parse::choice(text, &SWITCH)
            })?
            .unwrap_or(true),
            fabric,
            host_id,
            peer_timeout,
            stall_warn,
            fit: choice(env, self.fit, "RMA_FIT", &FITS)?,
            peer_quota: setting(env, self.peer_quota, "RMA_PEER_QUOTA", parse::size)?,
            connection_limit: bounded(
                self.connection_limit,
                "RMA_CONNECTION_LIMIT",
                parse::count,
                1,
                1 << 20,
            )?
            .unwrap_or(1024),
            call_limit: bounded(self.call_limit, "RMA_CALL_LIMIT", parse::size, 1, 1 << 30)?
                .unwrap_or(16 << 20),
            call_concurrency: bounded(
                self.call_concurrency,
                "RMA_CALL_CONCURRENCY",
                parse::count,
                1,
                1 << 20,
            )?
            .unwrap_or(1 << 14),
            mode: choice(env, self.mode, "RMA_PROGRESS_MODE", &MODES)?,
            place: choice(env, self.place, "RMA_PROGRESS_PLACE", &PLACES)?,
            spin,
            heap_limit: heap_limit.unwrap_or_else(|| default_heap_limit(1)),
            is_heap_limit_default: heap_limit.is_none(),
            eager_limit: bounded(self.eager_limit, "RMA_EAGER_LIMIT", parse::size, 0, MAX_EAGER)?
                .unwrap_or(MAX_EAGER),
            offload_threshold: bounded(
                self.offload_threshold,
                "RMA_OFFLOAD_THRESHOLD",
                parse::size,
                1,
                1 << 30,
            )?
            .unwrap_or(384 << 10),
            queue_limit: bounded(self.queue_limit, "RMA_QUEUE_LIMIT", parse::count, 1, 1 << 30)?
                .unwrap_or(1 << 20),
        })
    }
}

fn setting<T>(
    env: &dyn Fn(&str) -> Option<OsString>,
    chosen: Option<T>,
    name: &str,
    parse: impl Fn(&str) -> parse::Parsed<T>,
) -> Result<Option<T>> {
    let text = env(name).unwrap_or_default();
    let text = text.to_string_lossy();
    if chosen.is_some() || typed::trim(&text).is_empty() {
        return Ok(chosen);
    }
    parse(typed::trim(&text))
        .map(Some)
        .map_err(|expected| invalid(format!("{name} is {text:?}, but must be {expected}")))
}

fn check_rails(list: &str) -> Result<()> {
    match rma_net::names(list).len() {
        1..=MOST_RAILS => Ok(()),
        count => Err(invalid(format!(
            "RMA_INTERFACE is {list}, which names {count} interfaces; it can name 1 to {MOST_RAILS}, as in ib0,ib1"
        ))),
    }
}

/// A name with such a character would match nothing, and look right in every message.
fn check_visible(name: &str, value: Option<&str>) -> Result<()> {
    match value.filter(|value| value.contains(typed::is_unseen)) {
        Some(value) => {
            Err(invalid(format!("{name} is {value:?}, which has an invisible character")))
        }
        None => Ok(()),
    }
}

fn choice<T: Copy + Default>(
    env: &dyn Fn(&str) -> Option<OsString>,
    chosen: Option<T>,
    name: &str,
    choices: &[(&str, T)],
) -> Result<T> {
    Ok(setting(env, chosen, name, |text| parse::choice(text, choices))?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(choices: Choices, name: &str, value: &str) -> Result<Settings> {
        choices.resolve_in(&|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn the_builder_beats_the_environment_and_that_beats_the_default() {
        let mode = |mode, value| {
            resolve(Choices { mode, ..Choices::default() }, "RMA_PROGRESS_MODE", value)
                .unwrap()
                .mode
        };
        assert_eq!(mode(None, " "), ProgressMode::Adaptive);
        assert_eq!(mode(None, " POLL "), ProgressMode::Poll);
        assert_eq!(mode(Some(ProgressMode::Interrupt), "poll"), ProgressMode::Interrupt);
    }

    #[test]
    fn the_settings_of_the_fabric_are_read_as_people_type_them() {
        let with = |name, value| resolve(Choices::default(), name, value).unwrap();
        assert_eq!(
            with("RMA_PROVIDER", " TCP ; OFI_RXM\r").fabric.provider.unwrap(),
            "tcp;ofi_rxm"
        );
        assert_eq!(with("RMA_INTERFACE", " ib0 ").fabric.interface.unwrap(), "ib0");
        assert_eq!(
            with("RMA_LIBFABRIC", " /opt/My Lib.so ").fabric.library,
            Some("/opt/My Lib.so".into())
        );
        assert_eq!(with("RMA_LIBFABRIC", " ").fabric.library, None);
        assert_eq!(with("RMA_PEER_TIMEOUT", "1.5 MIN").peer_timeout, Duration::from_secs(90));
    }

    #[test]
    fn the_settings_of_lanes_and_coalescing_are_read_as_people_type_them() {
        let with = |name, value| resolve(Choices::default(), name, value).unwrap();
        assert_eq!(with("RMA_LANE_POLICY", " Shared").lane_limit, 1);
        assert_eq!(with("RMA_LANE_POLICY", "DEDICATED").lane_limit, 128);
        assert_eq!(with("RMA_LANE_LIMIT", " 16 ").lane_limit, 16);
        assert_eq!(
            ["OFF", "0", "True", ""].map(|text| with("RMA_COALESCING", text).coalesces),
            [false, false, true, true]
        );
    }

    #[test]
    fn every_setting_is_read_through_marks_quotes_and_line_ends() {
        let values = "node:80 99 16M on 9 8k on best 1G a lo 2 shared lib.so - 1M 1M 5s 7-9 poll manual tcp 9 1ms 1s shm";
        for (name, value) in names::SETTINGS.into_iter().zip(values.split(' ')) {
            let with =
                |value: &str| format!("{:?}", resolve(Choices::default(), name, value).unwrap());
            for form in ["\u{feff}_\r\n", "\"_\"", " '_'\r", "“_”", "\u{a0}_\u{200b}"] {
                assert_eq!(with(&form.replace('_', value)), with(value), "{name} as {form:?}");
                assert_eq!(with(&form.replace('_', "")), with(""), "{name} as {form:?}");
            }
        }
        assert_eq!("\u{feff}'SHM'\r\n".parse::<Transport>().unwrap(), Transport::Shm);
    }

    #[test]
    fn an_unseen_character_within_a_value_is_shown() {
        for name in names::SETTINGS.into_iter().filter(|&name| name != "RMA_LIBPMIX") {
            let error = resolve(Choices::default(), name, "1\u{200b}0").unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(r"1\u{200b}0"), "{error}");
        }
    }

    #[test]
    fn a_bad_value_is_an_error_that_says_what_is_right() {
        let error = |name, value| resolve(Choices::default(), name, value).unwrap_err().to_string();
        assert_eq!(
            error("RMA_TRANSPORT", "udp"),
            r#"RMA_TRANSPORT is "udp", but must be one of auto, shm, tcp, fabric"#
        );
        assert_eq!(
            error("RMA_EAGER_LIMIT", "1m"),
            "RMA_EAGER_LIMIT is 1048576, but can be at most 163840"
        );
        assert_eq!(error("RMA_QUEUE_LIMIT", "0"), "RMA_QUEUE_LIMIT is 0, but must be at least 1");
        assert!(error("RMA_HEAP_LIMIT", "lots").contains("512MiB"));
        assert!(error("RMA_PEER_TIMEOUT", "1s").contains("from 2s to 24h"));
        assert!(error("RMA_PORTS", "9-7").contains("7000-7099"));
        assert!(error("RMA_ADVERTISE", "http://node").contains("HOST or HOST:PORT"));
        let encrypted = || Choices { encryption: Some(Encryption::On), ..Choices::default() };
        for (name, value) in [("RMA_TRANSPORT", "fabric"), ("RMA_PROVIDER", "verbs")] {
            assert!(
                resolve(encrypted(), name, value)
                    .unwrap_err()
                    .to_string()
                    .contains("not encrypted")
            );
        }
        assert!(error("RMA_SPIN", "50").contains("50us"));
    }
}
