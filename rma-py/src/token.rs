//! `Token`.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::dtype::Element;

/// The name of a region, which a peer turns into a `Remote` with `Peer.attach`. It can be pickled.
#[pyclass(frozen, eq, hash, module = "rma_async")]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Token {
    /// The three integers that stand for it in serde's formats.
    #[pyo3(get)]
    pub(crate) words: [u64; 3],
}

impl Token {
    pub(crate) fn of<T: rma_async::Pod>(token: rma_async::Token<T>) -> Self {
        Self { words: bytemuck::cast(token) }
    }

    pub(crate) fn typed<T: Element>(&self) -> rma_async::Token<T> {
        bytemuck::cast(self.words)
    }
}

#[pymethods]
impl Token {
    #[new]
    fn new(words: [u64; 3]) -> Self {
        Self { words }
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, ([u64; 3],)) {
        (py.get_type::<Self>(), (self.words,))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.typed::<u8>())
    }
}
