//! What a receive finds while it spins. Both ranks are driven by hand, so no other thread finds it first.

use rma_async::{ProgressPlace, Transport, World};

use crate::data::{is_zero, pattern};
use crate::support::processes::alone;
use crate::support::{cases, drive, other, pair};

fn connected(transport: Transport) -> (World, World) {
    let builder = World::builder().transport(transport).provider("tcp");
    let [sender, receiver] = pair(builder.progress_place(ProgressPlace::Manual));
    drive(&receiver, other(&sender).send_value(0, 0u8));
    drive(&sender, other(&receiver).recv_value::<u8>(0));
    (sender, receiver)
}

fn a_long_receive_is_filled_by_its_own_message_alone(transport: Transport) {
    alone(|| {
        let (sender, receiver) = connected(transport);
        let send = |tag, bytes: &[u8]| drive(&receiver, other(&sender).send_slice(tag, bytes));
        for len in [0, 8, 512, 4099, 16_000] {
            let own = pattern(len, 0);
            let (room, foreign) = (len.max(512) + 9, vec![0xff; len + 9]);
            for is_first in [true, false] {
                let receive = other(&receiver).recv_into(1, receiver.buf::<u8>(room).unwrap());
                if !is_first {
                    send(2, &foreign);
                }
                send(1, &own);
                let message = drive(&sender, receive);
                assert_eq!(*message, own);
                assert!(is_zero(&message.into_buffer()[len..]));
                if !is_first {
                    assert_eq!(*drive(&sender, other(&receiver).recv::<u8>(2)), foreign);
                }
            }
        }
    });
}

fn a_spinning_receive_returns_credit(transport: Transport) {
    alone(|| {
        let (sender, receiver) = connected(transport);
        for _ in 0..200 {
            let receive = other(&receiver).recv_into(1, receiver.buf::<u8>(16_000).unwrap());
            let send = other(&sender).send_slice(1, &[1u8; 16_000]);
            assert_eq!(drive(&sender, receive).len(), 16_000);
            drive(&receiver, send);
            sender.endpoint().progress();
        }
        assert_eq!(sender.endpoint().stats().credit_waits(), 0);
    });
}

cases! { a_spinning_receive_returns_credit:
    messages_that_a_spinning_receive_takes_from_a_ring_give_their_credit_back(Transport::Shm);
    those_from_the_fabric_give_their_credit_back(Transport::Fabric);
}

cases! { a_long_receive_is_filled_by_its_own_message_alone:
    a_spinning_receive_takes_only_its_own_message_from_a_ring(Transport::Shm);
    a_spinning_receive_takes_only_its_own_message_from_the_fabric(Transport::Fabric);
}
