//! The socket against a plain tungstenite.

use std::future::poll_fn;

use futures_util::FutureExt;
use tokio::io::{DuplexStream, duplex};

use super::*;

const LIMIT: usize = 1 << 20;

async fn pair(role: Role) -> (Socket, WebSocketStream<DuplexStream>) {
    let (ours, theirs) = duplex(4 * LIMIT);
    let other = if role == Role::Client { Role::Server } else { Role::Client };
    let theirs = WebSocketStream::from_raw_socket(theirs, other, None).await;
    (Socket::new(Box::new(ours), Vec::new(), role, LIMIT).await, theirs)
}

async fn receive(socket: &mut Socket) -> Result<Utf8Bytes, Closed> {
    loop {
        if let Some(text) = poll_fn(|cx| socket.poll_next(cx)).await? {
            return Ok(text);
        }
    }
}

fn fragment(payload: &[u8], kind: Data, is_final: bool) -> Message {
    Message::Frame(Frame::message(payload.to_vec(), OpCode::Data(kind), is_final))
}

#[tokio::test]
async fn text_of_each_length_crosses_both_ways() {
    for role in [Role::Client, Role::Server] {
        let (mut ours, mut theirs) = pair(role).await;
        for length in [0, 1, 125, 126, FRAGMENT_BYTES / 3, FRAGMENT_BYTES / 3 + 1, LIMIT / 3] {
            let text = "€".repeat(length);
            theirs.send(Message::text(&text)).await.unwrap();
            assert!(receive(&mut ours).await.unwrap() == text);
            let mut queue = VecDeque::from([text.clone()]);
            poll_fn(|cx| ours.poll_write(cx, &mut queue)).await.unwrap();
            assert!(theirs.next().await.unwrap().unwrap() == Message::text(text));
        }
    }
}

#[tokio::test]
async fn the_memory_of_a_peers_large_frame_is_let_go_within_one_read_buffer_of_later_traffic() {
    let (mut ours, mut theirs) = pair(Role::Server).await;
    theirs.send(Message::text("x".repeat(LIMIT))).await.unwrap();
    let large = Bytes::from(receive(&mut ours).await.unwrap());
    assert!(!large.is_unique());
    // As if the driver had dropped its message, with the test's copy in place of the socket's.
    ours.large_message = None;
    for _ in 0..=READ_BYTES / 1024 {
        theirs.send(Message::text("x".repeat(1024))).await.unwrap();
        receive(&mut ours).await.unwrap();
    }
    assert!(large.is_unique());
    ours.large_message = Some(large);
    assert!(receive(&mut ours).now_or_never().is_none() && ours.large_message.is_none());
}

#[tokio::test]
async fn what_breaks_the_rules_closes_with_its_code() {
    let half = &vec![b'x'; LIMIT / 2 + 1];
    for (messages, code) in [
        (vec![fragment(half, Data::Text, false), fragment(half, Data::Continue, true)], 1009),
        (vec![fragment(b"x", Data::Continue, true)], 1002),
        (vec![fragment(b"x", Data::Text, false), Message::text("x")], 1002),
        (vec![fragment(&[0xff], Data::Text, true)], 1007),
        (vec![Message::Close(None)], 1000),
    ] {
        let (mut ours, mut theirs) = pair(Role::Server).await;
        for message in messages {
            theirs.send(message).await.unwrap();
        }
        assert_eq!(receive(&mut ours).await.unwrap_err().code, code);
    }
}
