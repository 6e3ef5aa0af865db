//! The server's address holds its secret, so it comes from the environment: every user of a host
//! can read a program's arguments.

use std::env;

use rma_async::Address;

use crate::protocol::Result;

const VARIABLE: &str = "BLOB_STORE_ADDRESS";

pub fn from_env() -> Result<Address> {
    let text = env::var_os(VARIABLE)
        .ok_or_else(|| format!("set {VARIABLE} to the address that the server has printed"))?;
    Ok(text.to_string_lossy().parse().map_err(|error| format!("{VARIABLE} is wrong: {error}"))?)
}

/// Refuses an address among the arguments, where it would be taken for a key or a file.
pub fn check_arguments() -> Result<()> {
    let is_address = |word: &str| word.split('=').any(|part| part.parse::<Address>().is_ok());
    if env::args_os().any(|word| is_address(&word.to_string_lossy())) {
        let why = "other users can read the secret of an address that is an argument";
        return Err(format!("{why}; put it in {VARIABLE} instead").into());
    }
    Ok(())
}
