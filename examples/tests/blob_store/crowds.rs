//! Many clients at once. They are connections of this process, for a process each would take minutes on the fabric.

use std::fs;

use futures::future::{join_all, try_join_all};
use indicatif::ProgressBar;

use super::harness::{Over, Store, block_on, noise};
use super::process::eventually;

const CLIENTS: usize = 256;

on_each_transport!(it_serves_256_clients_that_are_connected_at_once);

fn it_serves_256_clients_that_are_connected_at_once(over: Over) {
    let store = Store::start(over, &[]);
    let value_of = |client: usize| noise(client as u64, 100_000 + client);
    let names: Vec<_> = (0..CLIENTS).map(|client| client.to_string()).collect();
    let files: Vec<_> = names.iter().map(|name| store.path(name)).collect();
    files.iter().enumerate().for_each(|(client, file)| fs::write(file, value_of(client)).unwrap());
    let idle = store.server.descriptors();
    let connect_all = async || {
        let clients = join_all(names.iter().map(|_| store.connect())).await;
        assert!(store.server.descriptors() >= idle + CLIENTS);
        clients.into_iter().enumerate()
    };
    block_on(async {
        let puts = connect_all().await;
        let puts = puts.map(|(i, client)| client.put(&names[i], &files[i], ProgressBar::hidden()));
        try_join_all(puts).await.unwrap();
        // Each fetches what its neighbour has stored.
        let gets = connect_all().await.map(|(i, client)| {
            client.get(&names[(i + 1) % CLIENTS], &files[i], ProgressBar::hidden())
        });
        try_join_all(gets).await.unwrap();
    });
    for (client, file) in files.iter().enumerate() {
        assert!(fs::read(file).unwrap() == value_of((client + 1) % CLIENTS), "client {client}");
    }
    eventually("the descriptors are closed", || store.server.descriptors() < idle + 16);
}
