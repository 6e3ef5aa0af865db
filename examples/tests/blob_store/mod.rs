//! The blob store, as real processes on loopback.

/// Makes a test for each transport of each function, which takes an [`Over`](harness::Over).
macro_rules! on_each_transport {
    ($($name:ident),* $(,)?) => {
        mod on_shm {
            $(#[test] fn $name() { super::$name(super::Over::Shm) })*
        }
        mod on_tcp {
            $(#[test] fn $name() { super::$name(super::Over::Tcp) })*
        }
        mod on_the_fabric {
            $(#[test] fn $name() { super::$name(super::Over::Fabric) })*
        }
    };
}

mod bad_input;
#[expect(dead_code, reason = "the tests list through the program")]
#[path = "../../blob-store/client/mod.rs"]
mod client;
mod crowds;
mod endings;
mod faults;
mod files;
mod harness;
mod huge;
mod process;
#[path = "../../blob-store/protocol.rs"]
pub mod protocol;
mod races;
mod storing;
