//! The engine: every protocol, written once above the transports.
//!
//! The modules below are layers, lowest first. Each imports only those before it, and owns its state.
//! Nothing here blocks, takes a lock or lets a clock decide anything but speed and timeouts.

pub(crate) mod base;

pub(crate) mod region;

pub(crate) mod rma;

pub(crate) mod group;

pub(crate) mod message;

pub(crate) mod alloc;

pub(crate) mod pipe;

pub(crate) mod collective;

pub(crate) mod window;

pub(crate) mod driver;
