//! What a program may be handed by its user: tokens, addresses and settings.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use futures::executor::block_on;

use crate::settings::Choices;
use crate::{Address, Buf, ErrorKind, Region, Token, World};

thread_local! {
    static OWNER: (Vec<World>, Region<Buf<u8>>) = {
        let worlds = World::simulated(2, 0).unwrap();
        let region = worlds[1].expose(worlds[1].buf(8).unwrap()).unwrap();
        (worlds, region)
    };
}

/// Tries the input as a token, and as what one differs by from the real one, which alone may attach.
pub fn tokens(input: &[u8]) {
    OWNER.with(|(worlds, region)| {
        let mut near = region.token();
        bytemuck::bytes_of_mut(&mut near)
            .iter_mut()
            .rev()
            .zip(input)
            .for_each(|(byte, by)| *byte ^= by);
        for token in cbor4ii::serde::from_slice::<Token<u8>>(input).into_iter().chain([near]) {
            match block_on(worlds[0].peer(1).unwrap().attach(token)) {
                Ok(_) => assert_eq!(token, region.token()),
                Err(error) => {
                    assert_ne!(token, region.token());
                    assert_eq!(error.kind(), ErrorKind::Revoked, "{error}");
                }
            }
        }
    });
}

/// One that is read prints as itself, and keeps its secret out of `Debug`.
pub fn addresses(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let whole = format!("rma://{text}/{:032x}", u128::MAX);
    let parsed = [text.parse(), whole.parse()].into_iter().flatten();
    for address in parsed.chain(cbor4ii::serde::from_slice::<Address>(input)) {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        assert_eq!(
            format!("{address:?}"),
            format!("Address({}:{})", address.host(), address.port())
        );
    }
}

/// The first byte picks a variable, and the rest is its value. An error names the variable.
pub fn settings(input: &[u8]) {
    let Some((&pick, value)) = input.split_first() else { return };
    let (asked, picked) = (Cell::new(0), Cell::new(None));
    let env = |name: &str| {
        if asked.replace(asked.get() + 1) != pick % 32 {
            // Its default is read from files.
            return (name == "RMA_HEAP_LIMIT").then(|| "1G".into());
        }
        picked.set(Some(name.to_owned()));
        Some(OsString::from_vec(value.into()))
    };
    if let Err(error) = Choices::default().resolve_in(&env) {
        assert!(error.to_string().contains(&picked.take().unwrap()), "{error}");
    }
}
