//! Internal to `rma-async`, with no stable interface: use that crate instead.
