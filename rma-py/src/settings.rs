//! Keyword arguments as the settings of a builder.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyString};
use rma_async::{Builder, ProgressPlace};
use rma_os::parse::{self, Parsed};
use rma_os::typed::trim;

use crate::error::{Result, invalid};

pub(crate) type Settings<'py> = Bound<'py, PyDict>;

pub(crate) fn builder(settings: Option<&Settings>) -> Result<Builder> {
    let mut chosen = settings.into_iter().flatten().filter(|(_, value)| !value.is_none());
    chosen.try_fold(Builder::default(), |builder, (name, value)| {
        set(builder, name.extract()?, &value)
    })
}

fn set(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> Result<Builder> {
    let text = value.str()?;
    let text = trim(text.to_str()?);
    // A size such as 2e9 is a float.
    let text =
        text.strip_suffix(".0").filter(|_| value.is_instance_of::<PyFloat>()).unwrap_or(text);
    fn parsed<T>(name: &str, text: &str, parse: fn(&str) -> Parsed<T>) -> Result<T> {
        parse(text)
            .map_err(|expected| invalid(format!("{name} is {text:?}, but must be {expected}")))
    }
    let (size, count) = (|| parsed(name, text, parse::size), || parsed(name, text, parse::count));
    let time = || match value.is_instance_of::<PyString>() {
        true => parsed(name, text, parse::duration),
        false => seconds(name, value.extract()?),
    };
    Ok(match name {
        "advertise" => builder.advertise(text),
        "call_limit" => builder.call_limit(size()?),
        "coalescing" => builder.coalescing(value.extract()?),
        "connection_limit" => builder.connection_limit(count()?),
        "eager_limit" => builder.eager_limit(size()?),
        "encryption" => builder.encryption(text.parse()?),
        "fit" => builder.fit(text.parse()?),
        "heap_limit" => builder.heap_limit(size()?),
        "host_id" => builder.host_id(text),
        "interface" => builder.interface(text),
        "lane_limit" => builder.lane_limit(count()?),
        "lane_policy" => builder.lane_policy(text.parse()?),
        "libfabric" => builder.libfabric(text),
        "offload_threshold" => builder.offload_threshold(size()?),
        "peer_quota" => builder.peer_quota(size()?),
        "peer_timeout" => builder.peer_timeout(time()?),
        "ports" => builder.ports(parsed(name, text, parse::ports)?),
        "progress_mode" => builder.progress_mode(text.parse()?),
        "progress_place" => match text.parse()? {
            ProgressPlace::Runtime => {
                return Err(invalid(
                    "progress_place is \"runtime\", but Python has only \"thread\" and \"manual\"",
                ));
            }
            place => builder.progress_place(place),
        },
        "provider" => builder.provider(text),
        "queue_limit" => builder.queue_limit(count()?),
        "spin" => builder.spin(time()?),
        "stall_warn" => builder.stall_warn(time()?),
        "transport" => builder.transport(text.parse()?),
        _ => return Err(PyTypeError::new_err(format!("there is no setting {name:?}")).into()),
    })
}

pub(crate) fn seconds(name: &str, seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        invalid(format!("{name} is {seconds}, but must be a number of seconds from 0 up"))
    })
}
