//! A service that does whatever a test asks of it.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rma_async::service::{BoxError, Client, ReplySink, Service, async_trait, deadline};
use rma_async::{Buf, Peer, Region, Token};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Echo(Vec<u8>),
    /// Answers with so many bytes.
    Make(usize),
    /// Copies the client's region into one of the server's.
    Copy(Token<u8>),
    /// Runs until the service is opened.
    Wait,
    WaitWith(Vec<u8>),
    Panic,
    /// Answers with the time that is left until the deadline.
    TimeLeft,
    /// Keeps its thread until the service is opened.
    Block,
    /// A stream of so many replies of so many bytes, each filled with its number.
    Count(usize, usize, Ending),
}

/// What the service does after the replies of a stream.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Ending {
    Clean,
    Error,
    Panic,
    Wait,
    /// Tries to send so many bytes, ignores the error, and ends cleanly.
    Overlong(usize),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub bytes: Vec<u8>,
    pub token: Option<Token<u8>>,
    /// How many calls had started, with this one.
    pub started: usize,
    pub time_left: Option<Duration>,
}

pub type Caller = Client<Request, Reply>;

#[derive(Default)]
pub struct Tester {
    /// The calls that have started, and the replies of streams that have been sent.
    pub started: AtomicUsize,
    pub sent: AtomicUsize,
    /// Futures of `Wait`, `Block` and `Count` that exist, and clients that have parted.
    pub running: AtomicUsize,
    pub parted: AtomicUsize,
    is_open: watch::Sender<bool>,
    copies: Mutex<Vec<(usize, Region<Buf<u8>>)>>,
}

impl Tester {
    pub fn open(&self) {
        self.is_open.send_replace(true);
    }

    fn run(&self) -> Running<'_> {
        self.running.fetch_add(1, SeqCst);
        Running(&self.running)
    }

    async fn opened(&self) {
        self.is_open.subscribe().wait_for(|&is_open| is_open).await.unwrap();
    }
}

struct Running<'a>(&'a AtomicUsize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[async_trait]
impl Service for Tester {
    type Request = Request;
    type Reply = Reply;

    async fn call(&self, client: Peer, request: Request) -> Reply {
        let mut reply =
            Reply { started: self.started.fetch_add(1, SeqCst) + 1, ..Reply::default() };
        match request {
            Request::Echo(bytes) => reply.bytes = bytes,
            Request::Make(len) => reply.bytes = vec![0; len],
            Request::Copy(token) => {
                let (theirs, endpoint) = (client.attach(token).await.unwrap(), client.endpoint());
                let copy = theirs.get(0, endpoint.buf(theirs.len()).unwrap()).await.unwrap();
                let copy = endpoint.expose(copy).unwrap();
                reply.token = Some(copy.token());
                self.copies.lock().unwrap().push((client.rank(), copy));
            }
            Request::Wait | Request::WaitWith(_) => {
                let _running = self.run();
                self.opened().await;
            }
            Request::Block => {
                let _running = self.run();
                while !*self.is_open.borrow() {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            Request::TimeLeft => {
                reply.time_left = deadline().map(|deadline| deadline - Instant::now())
            }
            Request::Count(..) => unreachable!("it is a stream"),
            // It skips the panic hook, and so prints nothing.
            Request::Panic => std::panic::resume_unwind(Box::new("as asked")),
        }
        reply
    }

    async fn stream(
        &self,
        client: Peer,
        request: Request,
        replies: &mut ReplySink<Reply>,
    ) -> Result<(), BoxError> {
        let Request::Count(count, len, ending) = request else {
            return Ok(replies.send(self.call(client, request).await).await?);
        };
        let _running = self.run();
        for number in 0..count {
            replies.send(Reply { bytes: vec![number as u8; len], ..Reply::default() }).await?;
            self.sent.fetch_add(1, SeqCst);
        }
        match ending {
            Ending::Clean => {}
            Ending::Error => return Err("the disk has failed".into()),
            Ending::Panic => std::panic::resume_unwind(Box::new("as asked")),
            Ending::Wait => self.opened().await,
            Ending::Overlong(len) => {
                replies.send(Reply { bytes: vec![0; len], ..Reply::default() }).await.unwrap_err();
                replies.send(Reply::default()).await.unwrap_err();
            }
        }
        Ok(())
    }

    async fn parted(&self, client: Peer) {
        self.copies.lock().unwrap().retain(|copy| copy.0 != client.rank());
        self.parted.fetch_add(1, SeqCst);
    }
}
