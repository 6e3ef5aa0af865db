//! The choice of transport, from the command line or the environment.

use std::env;
use std::ffi::OsString;

pub const VARIABLE: &str = "RMA_TRANSPORT";
const NAMES: [&str; 4] = ["auto", "shm", "tcp", "fabric"];

/// Gives the transport's name in lower case. An empty setting counts as none.
pub fn choose(option: Option<OsString>) -> Result<&'static str, String> {
    for (origin, setting) in [("--transport", option), (VARIABLE, env::var_os(VARIABLE))] {
        let setting = setting.unwrap_or_default();
        let setting = setting.to_string_lossy();
        let setting = rma_os::typed::trim(&setting);
        if !setting.is_empty() {
            let name = NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(setting));
            return name.ok_or_else(|| {
                format!("unknown transport {setting:?} in {origin}; choose {}", NAMES.join(", "))
            });
        }
    }
    Ok("auto")
}
