//! [`Channel`].

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use rma_core::error::{Cause, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{TimeLimit, encode};
use super::{Call, Client, wire};
use crate::progress::Alarm;
use crate::{Address, Endpoint, Operation, Peer};

/// The pause before the next attempt to connect doubles from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A client that connects when it is first used, and again whenever its connection has ended. It is cheap to clone,
/// and its clones share one connection.
///
/// While there is no connection, calls wait for one. The attempts to connect are at most 10 ms apart at first, and
/// at most a second later on. A call gives up at its deadline, or without one after the
/// [peer timeout](crate::Builder::peer_timeout), with an error that says why the last attempt has failed.
///
/// A call that may have run is never repeated: if its connection ends, it fails. Only a call that was not sent, or that
/// a draining server has not started, goes to the next connection.
///
/// ```no_run
/// # async fn run(address: rma_async::Address) -> rma_async::Result<()> {
/// use std::time::Duration;
/// use rma_async::Endpoint;
/// use rma_async::service::Channel;
///
/// let lengths = Channel::<String, usize>::new(&Endpoint::new()?, address).with_timeout(Duration::from_secs(5));
/// assert_eq!(lengths.call(&"four".into()).await?, 4);
/// # Ok(()) }
/// ```
pub struct Channel<Request, Reply> {
    shared: Arc<Shared<Request, Reply>>,
    time_limit: TimeLimit,
}

struct Shared<Q, R> {
    endpoint: Endpoint,
    address: Address,
    /// The connection, or why the last attempt has failed.
    latest: Mutex<Option<Connected<Q, R>>>,
    /// Held by the one caller that connects.
    backoff: tokio::sync::Mutex<Backoff>,
}

type Connected<Q, R> = Result<Arc<Connection<Q, R>>>;

struct Connection<Q, R> {
    client: Client<Q, R>,
    /// The last call that the server has read, if it has said so as it closed.
    last_call: OnceLock<Option<u64>>,
}

impl<Q: Serialize, R: DeserializeOwned> Connection<Q, R> {
    /// Whether `call` has failed with `error` because the connection is ending, and no service has seen it.
    fn has_turned_away(&self, call: &Call<R>, error: &Error) -> bool {
        let receive = || {
            let mut receive = wire::receive(self.client.peer(), wire::LAST_CALL, size_of::<u64>());
            let Poll::Ready(message) = receive.poll_unconstrained(Waker::noop()) else {
                return None;
            };
            bytemuck::try_pod_read_unaligned(message.ok()?.bytes()).ok()
        };
        matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost)
            && call.exchange.taken_as.is_none_or(|number| {
                self.last_call.get_or_init(receive).is_some_and(|last| last < number)
            })
    }
}

struct Backoff {
    pause: Duration,
    next: Instant,
    /// It outlasts a caller that gives up, so that the next need not start again.
    attempt: Option<Operation<Peer>>,
}

impl Backoff {
    /// Plans the next attempt, at a random time so that the clients of a server that restarts do not all come at once.
    fn plan(&mut self, has_failed: bool) {
        self.pause = if has_failed { LONGEST_PAUSE.min(2 * self.pause) } else { SHORTEST_PAUSE };
        let share = 0.5 + f64::from(RandomState::new().hash_one(()) as u16) / f64::from(1 << 17);
        (self.next, self.attempt) = (Instant::now() + self.pause.mul_f64(share), None);
    }
}

impl<Q: Serialize, R: DeserializeOwned> Shared<Q, R> {
    fn latest(&self) -> MutexGuard<'_, Option<Connected<Q, R>>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_connection(&self) -> Option<Arc<Connection<Q, R>>> {
        let connection = self.latest().clone()?.ok()?;
        connection.client.peer().is_open().then_some(connection)
    }

    async fn connect(&self) -> Connected<Q, R> {
        let mut backoff = self.backoff.lock().await;
        loop {
            if let Some(connection) = self.open_connection() {
                return Ok(connection);
            }
            Alarm::new(&self.endpoint.handle.engine, backoff.next).await;
            let outcome =
                backoff.attempt.get_or_insert_with(|| self.endpoint.connect(&self.address)).await;
            backoff.plan(outcome.is_err());
            let outcome = outcome.map(|peer| {
                Arc::new(Connection { client: Client::new(peer), last_call: OnceLock::new() })
            });
            let _earlier = self.latest().replace(outcome.clone());
            // Only the close of our own endpoint is for good.
            if outcome
                .as_ref()
                .is_err_and(|it| it.kind() == ErrorKind::Closed && it.rank().is_none())
            {
                return outcome;
            }
        }
    }

    /// `since` is when the caller began to wait.
    async fn connection(&self, since: Instant, deadline: Option<Instant>) -> Connected<Q, R> {
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        let engine = &self.endpoint.handle.engine;
        let alarm = Alarm::new(engine, deadline.unwrap_or(since + engine.settings.peer_timeout));
        match select(alarm, pin!(self.connect())).await {
            Either::Left(_) => Err(self.why_unconnected(deadline.is_some())),
            Either::Right((connection, _)) => connection,
        }
    }

    fn why_unconnected(&self, has_expired: bool) -> Error {
        let (address, why) = (self.address.place.to_string(), "it has not answered in time".into());
        let error = self.latest().clone().and_then(Result::err);
        let error = error.unwrap_or_else(|| Cause::Refused { address, why }.into());
        if has_expired { Cause::Unconnected(error.to_string()).into() } else { error }
    }
}

impl<Q: Serialize, R: DeserializeOwned> Channel<Q, R> {
    /// A channel to the server at `address`. To be found again after a restart, that server
    /// [listens](Endpoint::listen) at its whole address.
    pub fn new(endpoint: &Endpoint, address: Address) -> Self {
        let backoff =
            Backoff { pause: SHORTEST_PAUSE / 2, next: Instant::now(), attempt: None }.into();
        let shared =
            Shared { endpoint: endpoint.clone(), address, latest: Mutex::default(), backoff };
        Self { shared: shared.into(), time_limit: TimeLimit::default() }
    }

    /// As [`Client::with_timeout`]. The time includes the wait for a connection.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { time_limit: TimeLimit { timeout: Some(timeout), ..self.time_limit }, ..self.clone() }
    }

    /// As [`Client::with_deadline`].
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self {
            time_limit: TimeLimit { deadline: Some(deadline), ..self.time_limit },
            ..self.clone()
        }
    }

    /// Waits for a connection, and gives its client, which has this channel's timeout and deadline. Use it for
    /// streams, and for calls whose tokens have to be attached on the same connection.
    ///
    /// # Errors
    ///
    /// If there is no connection in time, or the endpoint has closed.
    ///
    /// # Cancel safety
    ///
    /// An attempt to connect goes on, for the next caller.
    pub async fn client(&self) -> Result<Client<Q, R>> {
        let connection = self.shared.connection(Instant::now(), self.time_limit.deadline()).await?;
        Ok(connection.client.clone().with_time_limit(self.time_limit))
    }

    /// As [`Client::call`], but the request is sent only once the future is awaited and there is a connection.
    ///
    /// # Cancel safety
    ///
    /// As for `Client::call`.
    pub fn call(&self, request: &Q) -> impl Future<Output = Result<R>> + Send + use<Q, R> {
        let (shared, request) = (self.shared.clone(), encode(request));
        let (since, deadline) = (Instant::now(), self.time_limit.deadline());
        async move {
            let request = request?;
            loop {
                let connection = shared.connection(since, deadline).await?;
                let mut call = connection.client.start(Ok(request.clone()), deadline);
                match (&mut call).await {
                    Err(error) if connection.has_turned_away(&call, &error) => {
                        shared
                            .latest()
                            .take_if(|it| it.as_ref().is_ok_and(|it| Arc::ptr_eq(it, &connection)));
                    }
                    reply => return reply,
                }
            }
        }
    }
}

impl<Q, R> Clone for Channel<Q, R> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), time_limit: self.time_limit }
    }
}

impl<Q, R> fmt::Debug for Channel<Q, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("address", &self.shared.address).finish_non_exhaustive()
    }
}
