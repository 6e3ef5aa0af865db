//! The part of the party that a step is aimed at.

use rma_async::{ErrorKind, Result};

use super::originate::cut_short;
use super::{Action, MESSAGE, NEVER, NOTICE, Player, Step, TOKEN, Target};
use crate::data::assert_pattern;

impl Player {
    pub(super) async fn answer(&mut self, step: &Step, salt: usize) -> Result<()> {
        let (endpoint, &Step { len, polls, .. }) = (self.endpoint.clone(), step);
        let Target { peer, reader, held, .. } = self.target(step.from);
        match step.action {
            Action::Put if cut_short(peer.notified(NOTICE), polls).await?.is_none() => {
                peer.notified(NOTICE).await?;
            }
            Action::Send | Action::Deliver => {
                match cut_short(peer.recv_into(MESSAGE, endpoint.buf(len + 1)?), polls).await? {
                    Some(message) => assert_pattern(&message, len, salt),
                    None => assert_pattern(&peer.recv(MESSAGE).await?, len, salt),
                }
            }
            Action::Revoke => {
                let token = peer.recv_value(TOKEN).await?;
                match async { peer.attach(token).await?.get_vec(0, len).await }.await {
                    Ok(bytes) => assert_pattern(&bytes, len, salt),
                    Err(error) if error.kind() == ErrorKind::Revoked => {}
                    Err(error) => return Err(error),
                }
            }
            Action::Pipe => {
                let reader = reader.as_mut().unwrap();
                let message = match cut_short(reader.recv(), polls).await? {
                    Some(early) => early,
                    None => reader.recv().await?,
                };
                // Its writer stays until it has closed or died, either of which fails this.
                let Some(message) = message else { return peer.notified(NEVER).await.map(drop) };
                assert_pattern(&message, len, salt);
                held.iter()
                    .for_each(|(earlier, salt)| assert_pattern(earlier, earlier.len(), *salt));
                if len < 100 {
                    *held = Some((message, salt));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
