//! [`Server`].

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::channel::oneshot;
use futures::future::{BoxFuture, RemoteHandle, Shared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};
use rma_core::error::Result;
use slab::Slab;

use super::Service;
use super::handler::Handler;
use super::session::Supervisor;
use crate::ErrorKind;
use crate::{Listener, Peer};

/// Runs a [`Service`] for any number of clients. It is cheap to clone.
///
/// Within a tokio runtime, clients and calls run as tasks, side by side. On any other executor they all run,
/// interleaved, within the future that serves them. A client has at most [16,384](crate::Builder::call_concurrency)
/// calls handled at once, and its others wait their turn. [The module](super) has an example.
///
/// Unlike an [`Operation`](crate::Operation), a future that serves does nothing until it is awaited or spawned.
pub struct Server<S> {
    service: Arc<S>,
    handler: Arc<dyn Handler>,
    clients: Arc<Mutex<Slab<Peer>>>,
    /// Dropped to start the drain. Every future that serves holds a clone, so only `drain` does that.
    trigger: Arc<Mutex<Option<oneshot::Sender<()>>>>,
    draining: Draining,
}

pub(super) type Draining = Shared<oneshot::Receiver<()>>;

/// Runs `future` as a task if there is a runtime. Either way, dropping the result drops the future.
fn spawn<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> BoxFuture<'static, T> {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return future.boxed() };
    let (task, handle): (_, RemoteHandle<T>) = future.remote_handle();
    runtime.spawn(task);
    handle.boxed()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a client in the list for as long as it is served.
struct Listed(Arc<Mutex<Slab<Peer>>>, usize);

impl Drop for Listed {
    fn drop(&mut self) {
        let _client = lock(&self.0).remove(self.1);
    }
}

/// The loss of a client has been logged already.
fn log_end(ended: Result<()>) {
    if let Some(error) = ended.err().filter(|error| error.kind() != ErrorKind::PeerLost) {
        rma_core::log!(warn, %error, "serving a client has failed");
    }
}

impl<S: Service> Server<S> {
    /// A server that serves nobody yet.
    pub fn new(service: S) -> Self {
        let service = Arc::new(service);
        Self::with_handler(service.clone(), service)
    }
}

impl<S: Send + Sync + 'static> Server<S> {
    pub(super) fn with_handler(service: Arc<S>, handler: Arc<dyn Handler>) -> Self {
        let (trigger, draining) = oneshot::channel();
        let trigger = Arc::new(Mutex::new(Some(trigger)));
        Self { service, handler, clients: Arc::default(), trigger, draining: draining.shared() }
    }

    /// The clients that it is serving now. Each has its [address](Peer::address), and its counts of [calls](Peer::calls)
    /// and [bytes](Peer::bytes).
    pub fn clients(&self) -> Vec<Peer> {
        lock(&self.clients).iter().map(|(_, client)| client.clone()).collect()
    }

    /// The service that it runs.
    pub fn service(&self) -> &S {
        &self.service
    }

    /// Accepts clients and serves each, until a [`drain`](Self::drain) has ended. Nothing that a client does ends it.
    ///
    /// # Errors
    ///
    /// If the listener's endpoint closes.
    ///
    /// # Cancel safety
    ///
    /// The calls that are running are dropped, and the clients are [disconnected](Peer::disconnect).
    pub fn serve(&self, listener: Listener) -> impl Future<Output = Result<()>> + Send + use<S> {
        let this = self.clone();
        async move {
            let (mut sessions, mut draining) = (FuturesUnordered::new(), this.draining.clone());
            let mut next = listener.accept();
            let result = loop {
                select_biased! {
                    _ = draining => break Ok(()),
                    ended = sessions.select_next_some() => log_end(ended),
                    client = next => match client {
                        Ok(client) => {
                            sessions.push(spawn(this.serve_peer(client)));
                            next = listener.accept();
                        }
                        Err(error) => break Err(error),
                    },
                }
            };
            drop((next, listener));
            while let Some(ended) = sessions.next().await {
                log_end(ended);
            }
            result
        }
    }

    /// Serves one client, which may be a rank of a world, until it closes or a [`drain`](Self::drain) has
    /// ended. A connection is closed then. A peer has one server at a time in each world.
    ///
    /// # Errors
    ///
    /// If the client is lost, another server has it, or an operation on its connection was dropped and has failed.
    ///
    /// # Cancel safety
    ///
    /// The calls that are running are dropped, and fail. A connection is disconnected.
    pub fn serve_peer(&self, client: Peer) -> impl Future<Output = Result<()>> + Send + use<S> {
        let Self { handler, clients, draining, trigger, .. } = self.clone();
        let supervisor = Supervisor::new(handler, client.clone());
        async move {
            let key = lock(&clients).insert(client);
            let _held = (trigger, Listed(clients, key));
            supervisor.run(draining).await
        }
    }

    /// Starts a graceful end, on every clone: listeners are dropped, calls that are running finish and are
    /// answered, others fail with [`Closed`](crate::ErrorKind::Closed), and connections [close](Peer::close).
    ///
    /// A rank of a world stays open, and its calls that arrive after the drain has ended wait for the next server.
    /// A client that is stuck holds that up, so put a timeout around the future that serves.
    pub fn drain(&self) {
        let trigger = lock(&self.trigger).take();
        drop(trigger);
    }
}

impl<S> Clone for Server<S> {
    fn clone(&self) -> Self {
        Self {
            service: self.service.clone(),
            handler: self.handler.clone(),
            clients: self.clients.clone(),
            trigger: self.trigger.clone(),
            draining: self.draining.clone(),
        }
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}
