//! INT and TERM as futures, so that what is under way is dropped and cleans up.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::protocol::Result;

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [int, term] = &mut self.0;
        tokio::select! {
            _ = int.recv() => {}
            _ = term.recv() => {}
        }
    }

    /// Does `work`, unless a signal comes first.
    pub async fn interrupt(&mut self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            outcome = work => outcome,
            () = self.next() => Err("interrupted by a signal".into()),
        }
    }
}
