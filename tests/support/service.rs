//! A service that does whatever a test asks of it.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rma_async::service::{Client, Service, async_trait};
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
    Panic,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub bytes: Vec<u8>,
    pub token: Option<Token<u8>>,
}

pub type Caller = Client<Request, Reply>;

#[derive(Default)]
pub struct Tester {
    /// Futures of `Wait` that exist, and clients that have parted.
    pub running: AtomicUsize,
    pub parted: AtomicUsize,
    is_open: watch::Sender<bool>,
    copies: Mutex<Vec<(usize, Region<Buf<u8>>)>>,
}

impl Tester {
    pub fn open(&self) {
        self.is_open.send_replace(true);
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
        let mut reply = Reply::default();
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
            Request::Wait => {
                self.running.fetch_add(1, SeqCst);
                let _running = Running(&self.running);
                self.is_open.subscribe().wait_for(|&is_open| is_open).await.unwrap();
            }
            // It skips the panic hook, and so prints nothing.
            Request::Panic => std::panic::resume_unwind(Box::new("as asked")),
        }
        reply
    }

    async fn parted(&self, client: Peer) {
        self.copies.lock().unwrap().retain(|copy| copy.0 != client.rank());
        self.parted.fetch_add(1, SeqCst);
    }
}
