//! Which library, provider and interface to use, and why.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rma_core::error::{Cause, Result, invalid, system};
use rma_core::lane::MOST_RANKS;
use rma_fabric_sys::Library;
use rma_net::{Interface, Seat, interfaces};
use rma_os::signal::Mask;
use rma_os::typed;

use crate::ofi::{Offer, Summary};
use crate::place::{Place, Ranking};

/// The best first. Of the rest, `net` spins on its wait fd, `sockets` is slow, and `udp;ofi_rxd`
/// and `shm` hang when a peer dies, so those are used only if they are asked for by name.
const PREFERRED: [&str; 5] = ["cxi", "efa", "verbs;ofi_rxm", "tcp", "tcp;ofi_rxm"];
const LOCAL: [&str; 2] = ["shm", "sm2"];

/// What the user has set.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub library: Option<PathBuf>,
    pub provider: Option<String>,
    /// A list, with the name or address of a network interface or the name of a libfabric domain for each rail.
    pub interface: Option<String>,
}

impl Wishes {
    /// Fills in from the environment what is not set, and tidies all as people type it.
    pub fn or_from(&self, env: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let text = |chosen: &Option<String>, name| {
            let text = chosen.clone().or_else(|| Some(env(name)?.to_string_lossy().into()))?;
            Some(typed::trim(&text).to_owned()).filter(|text| !text.is_empty())
        };
        let file = env("RMA_LIBFABRIC").map(|file| PathBuf::from(typed::trim_file_name(&file)));
        Self {
            library: self.library.clone().or(file).filter(|file| file != Path::new("")),
            provider: text(&self.provider, "RMA_PROVIDER")
                .map(|name| name.to_lowercase().replace(' ', "")),
            interface: text(&self.interface, "RMA_INTERFACE"),
        }
    }
}

pub struct Choice {
    /// One for each rail.
    pub(crate) offers: Vec<Offer>,
    /// What to try in turn if the only rail cannot be opened.
    pub(crate) spares: Vec<Offer>,
    /// Tells the host's other ranks that we have a turn at its NICs.
    pub(crate) seat: Option<Seat>,
    /// The devices that the ranks of this host spread over, unless there are several rails.
    pub equals: Vec<String>,
    /// Where the control connections are accepted.
    pub control: IpAddr,
    pub reason: String,
}

/// Whether this process can see an RDMA device: of InfiniBand, RoCE, iWARP or EFA, or of Slingshot.
pub fn has_hardware() -> bool {
    let has = |folder, prefix| {
        let mut files = std::fs::read_dir(folder).into_iter().flatten().flatten();
        files.any(|file| file.file_name().to_string_lossy().starts_with(prefix))
    };
    has("/dev/infiniband", "uverbs") || has("/dev", "cxi")
}

/// Whether the kernel has an RDMA device of this name, whatever libfabric makes of it.
pub fn is_device(name: &str) -> bool {
    let name = name.strip_suffix("-rdm").unwrap_or(name).to_lowercase();
    ["infiniband", "cxi"]
        .iter()
        .any(|class| Path::new("/sys/class").join(class).join(&name).exists())
}

pub fn load(wishes: &Wishes) -> Result<&'static Library> {
    let name = wishes.library.as_deref().unwrap_or(Path::new("libfabric.so.1"));
    let _for_its_threads = Mask::block_asynchronous();
    Library::load(name).map_err(|error| {
        let remedy = match wishes.library {
            Some(_) => "RMA_LIBFABRIC must name a libfabric.so.1, or be unset",
            None => {
                "install it (`apt install libfabric1`, `dnf install libfabric`, or your site's \
                 module), or name its file in RMA_LIBFABRIC"
            }
        };
        Cause::NoLibfabric(format!("{error}; {remedy}")).into()
    })
}

/// Every way in which any provider could serve us.
pub fn offers(library: &'static Library) -> Vec<Summary> {
    Offer::list(library, None)
        .into_iter()
        .filter(Offer::is_enough)
        .map(|offer| offer.summary)
        .collect()
}

impl Choice {
    /// Unless the job `spans_hosts` or an interface is named, our sockets stay on loopback. The ranks of one `job`
    /// take the host's best NICs in turn.
    pub fn make(wishes: &Wishes, spans_hosts: bool, job: u128) -> Result<Self> {
        Self::make_near(wishes, spans_hosts, None, job)
    }

    /// Unless an interface is named, sockets go where a peer has been reached from, which is `ip`.
    pub fn make_at(wishes: &Wishes, ip: IpAddr) -> Result<Self> {
        Self::make_near(wishes, !ip.is_loopback(), Some(ip), 0)
    }

    fn make_near(
        wishes: &Wishes,
        spans_hosts: bool,
        ip: Option<IpAddr>,
        job: u128,
    ) -> Result<Self> {
        let (library, interfaces) = (load(wishes)?, interfaces()?);
        if interfaces.is_empty() {
            return Err(invalid("no network interface is up, not even loopback"));
        }
        if let Some(local) =
            wishes.provider.as_deref().filter(|name| spans_hosts && LOCAL.contains(name))
        {
            return Err(invalid(format!(
                "RMA_PROVIDER is {local}, which cannot reach another host"
            )));
        }
        let names = wishes
            .interface
            .as_deref()
            .map_or(vec![None], |list| rma_net::names(list).into_iter().map(Some).collect());
        let places: Vec<_> =
            names.iter().map(|&name| Place::new(name, &interfaces, spans_hosts).near(ip)).collect();
        let mut passed_over = Vec::new();
        for family in
            providers(wishes.provider.as_deref()).chunk_by(|a, b| short_name(a) == short_name(b))
        {
            let mut why = "is absent".to_owned();
            let rankings = family.iter().find_map(|&provider| {
                let rankings = places.iter().map(|place| {
                    let mut offers = Offer::list(library, Some(provider));
                    offers.retain(|offer| offer.is_enough() && is_named(&offer.summary, provider));
                    why_not(place, &offers).into_iter().for_each(|found| why = found);
                    Some(place.rank(offers)).filter(|ranking| !ranking.offers.is_empty())
                });
                rankings.collect::<Option<Vec<_>>>()
            });
            if let Some(rankings) = rankings {
                let provider = match wishes.provider {
                    Some(_) => "RMA_PROVIDER names the provider".into(),
                    None if passed_over.is_empty() => "it is the best provider".into(),
                    None => format!("it is the best provider here ({})", passed_over.join(", ")),
                };
                return Self::take(
                    rankings,
                    job,
                    places[0].control,
                    format!("{provider}; {}", places[0].reason),
                );
            }
            passed_over.push(format!(
                "{} {why}",
                wishes.provider.as_deref().unwrap_or(short_name(family[0]))
            ));
        }
        Err(invalid(nothing_fits(wishes, library, &interfaces, &passed_over)))
    }

    /// Takes one offer from the ranking of each rail.
    fn take(
        rankings: Vec<Ranking<Offer>>,
        job: u128,
        control: IpAddr,
        reason: String,
    ) -> Result<Self> {
        let (Ranking { offers, shared, equal }, is_alone) = (&rankings[0], rankings.len() == 1);
        let equals = offers[..*equal]
            .iter()
            .filter(|_| is_alone)
            .map(|it| it.summary.device().to_owned())
            .collect();
        let seat = (*shared > 1).then(|| {
            let mut devices = DefaultHasher::new();
            offers[..*shared].iter().for_each(|offer| offer.summary.domain.hash(&mut devices));
            Seat::take(format!("rma-nic-{job:032x}-{:x}", devices.finish()), MOST_RANKS)
        });
        let seat =
            seat.transpose().map_err(|error| system("take a turn at this host's NICs", error))?;
        let turn = seat.as_ref().map_or(0, |seat| seat.number as usize * rankings.len());
        let (mut offers, mut spares) = (Vec::new(), Vec::new());
        for (rail, mut ranking) in rankings.into_iter().enumerate() {
            ranking.offers[..ranking.shared].rotate_left((turn + rail) % ranking.shared);
            offers.push(ranking.offers.remove(0));
            spares.extend(
                ranking.offers.into_iter().filter(|spare| is_alone && spare.summary.is_hardware()),
            );
        }
        Ok(Self { offers, spares, seat, equals, control, reason })
    }

    /// Whether the provider moves its bytes over ordinary sockets.
    pub fn is_software(&self) -> bool {
        self.offers[0].is_software()
    }

    pub fn summary(&self) -> &Summary {
        &self.offers[0].summary
    }

    pub fn rails(&self) -> impl Iterator<Item = &Summary> {
        self.offers.iter().map(|offer| &offer.summary)
    }
}

/// What completes the name of a provider whose `offers` do not suit `place`, if it has any.
fn why_not(place: &Place<'_>, offers: &[Offer]) -> Option<String> {
    let mut admitted = offers.iter().map(|offer| &offer.summary).filter(|it| place.admits(it));
    let flawed =
        admitted.find_map(|it| Some(format!("cannot use {}, since {}", it.device(), it.flaw()?)));
    flawed.or(offers.first().map(|_| "is not on that interface".into()))
}

fn short_name(provider: &str) -> &str {
    provider.split_once(';').map_or(provider, |(core, _layer)| core)
}

/// The full names to try for what the user gave.
fn providers(wish: Option<&str>) -> Vec<&str> {
    let is_meant = |full: &&str| wish.is_none_or(|wish| *full == wish || short_name(full) == wish);
    let known: Vec<&str> = PREFERRED.into_iter().filter(is_meant).collect();
    if known.is_empty() { wish.into_iter().collect() } else { known }
}

/// libfabric also answers with layers over the provider that it was asked for.
fn is_named(offer: &Summary, provider: &str) -> bool {
    !PREFERRED.contains(&provider) || offer.provider == provider
}

fn nothing_fits(
    wishes: &Wishes,
    library: &'static Library,
    interfaces: &[Interface],
    passed_over: &[String],
) -> String {
    let list = |mut names: Vec<&str>| {
        names.sort_unstable();
        names.dedup();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    let mut offers = offers(library);
    offers.retain(|offer| PREFERRED.contains(&&*offer.provider));
    let providers = list(offers.iter().map(|offer| &*offer.provider).collect());
    let places = interfaces.iter().map(|interface| &*interface.name);
    let places = list(places.chain(offers.iter().map(|offer| &*offer.domain)).collect());
    let set = |name, value: Option<&str>| {
        value.map(|value| format!(" with {name}={value}")).unwrap_or_default()
    };
    format!(
        "libfabric {} has no provider to use{}{}{}: {}; RMA_PROVIDER can be {providers}, and RMA_INTERFACE {places}",
        library.version,
        set("RMA_PROVIDER", wishes.provider.as_deref()),
        set("RMA_INTERFACE", wishes.interface.as_deref()),
        set("FI_PROVIDER", std::env::var("FI_PROVIDER").ok().as_deref()),
        passed_over.join(", "),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_stand_for_full_ones_and_troublesome_providers_are_never_the_default() {
        assert_eq!(providers(Some("tcp")), ["tcp", "tcp;ofi_rxm"]);
        assert_eq!(providers(Some("tcp;ofi_rxm")), ["tcp;ofi_rxm"]);
        assert_eq!(providers(Some("verbs")), ["verbs;ofi_rxm"]);
        assert_eq!(providers(Some("psm3")), ["psm3"]);
        assert!(
            ["net", "sockets", "udp;ofi_rxd", "shm"]
                .iter()
                .all(|name| !providers(None).contains(name))
        );
    }
}
