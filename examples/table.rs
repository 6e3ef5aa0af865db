//! A server of a table, and a client of it.
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use rma_async::service::{Channel, Server, Service, async_trait};
use rma_async::{Endpoint, Peer};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
enum Request {
    Set { key: String, value: u64 },
    Get { key: String },
}

#[derive(Default)]
struct Table(Mutex<BTreeMap<String, u64>>);

#[async_trait]
impl Service for Table {
    type Request = Request;
    type Reply = Option<u64>;

    async fn call(&self, _client: Peer, request: Request) -> Option<u64> {
        let mut table = self.0.lock().unwrap();
        match request {
            Request::Set { key, value } => table.insert(key, value),
            Request::Get { key } => table.get(&key).copied(),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
    let address = listener.address().to_string(); // all that a client needs
    let server = Server::new(Table::default());
    let serving = tokio::spawn(server.serve(listener));

    // The client is usually another program.
    let table = Channel::<Request, Option<u64>>::new(&Endpoint::new()?, address.parse()?);
    let table = table.with_timeout(Duration::from_secs(5));
    table.call(&Request::Set { key: "answer".into(), value: 42 }).await?;
    assert_eq!(table.call(&Request::Get { key: "answer".into() }).await?, Some(42));

    server.drain();
    Ok(serving.await??)
}
