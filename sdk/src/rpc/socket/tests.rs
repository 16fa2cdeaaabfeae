//! The framing, against frames that tungstenite writes and reads.

use std::future::poll_fn;

use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::io::{DuplexStream, duplex};
use tokio_tungstenite::WebSocketStream;
use tungstenite::Message;
use tungstenite::protocol::frame::Frame;

use super::*;

const LIMIT: usize = 1 << 20;

async fn pair(role: Role) -> (Socket, WebSocketStream<DuplexStream>) {
    let (ours, theirs) = duplex(4 * LIMIT);
    let other = if role == Role::Client { Role::Server } else { Role::Client };
    let theirs = WebSocketStream::from_raw_socket(theirs, other, None).await;
    (Socket::new(Box::new(ours), Vec::new(), role, LIMIT), theirs)
}

async fn receive(socket: &mut Socket) -> Result<String, Closed> {
    loop {
        if let Some(text) = socket.next_text()? {
            return Ok(text.into_owned());
        }
        poll_fn(|cx| socket.poll_read(cx)).await?;
    }
}

fn fragment(payload: &[u8], kind: Data, is_final: bool) -> Message {
    Message::Frame(Frame::message(payload.to_vec(), OpCode::Data(kind), is_final))
}

#[tokio::test]
async fn text_of_each_length_crosses_both_ways_and_leaves_small_buffers() {
    for role in [Role::Client, Role::Server] {
        let (mut ours, mut theirs) = pair(role).await;
        for length in [0, 1, 15, 16, 17, 125, 126, 65_535, 65_536, LIMIT] {
            let text: String = ('a'..='z').cycle().take(length).collect();
            theirs.send(Message::text(&text)).await.unwrap();
            assert!(receive(&mut ours).await.unwrap() == text);
            ours.push_text(text.as_bytes());
            poll_fn(|cx| ours.poll_flush(cx, &mut 0)).await.unwrap();
            assert!(theirs.next().await.unwrap().unwrap() == Message::text(text));
        }
        assert!(receive(&mut ours).now_or_never().is_none());
        assert!(ours.input.capacity().max(ours.output.capacity()) <= KEPT_BYTES);
    }
}

#[tokio::test]
async fn fragments_are_joined_around_pings_and_only_the_last_ping_is_answered() {
    let (mut ours, mut theirs) = pair(Role::Server).await;
    let (first, second) = "é".as_bytes().split_at(1);
    for message in [
        Message::binary(vec![0xff]),
        fragment(first, Data::Text, false),
        Message::Ping("one".into()),
        Message::Ping("two".into()),
        fragment(second, Data::Continue, true),
    ] {
        theirs.send(message).await.unwrap();
    }
    assert_eq!(receive(&mut ours).await.unwrap(), "é");
    poll_fn(|cx| ours.poll_flush(cx, &mut 0)).await.unwrap();
    assert_eq!(theirs.next().await.unwrap().unwrap(), Message::Pong("two".into()));
    assert!(theirs.next().now_or_never().is_none());
}

#[tokio::test]
async fn what_breaks_the_rules_closes_with_its_code() {
    let half = &vec![b'x'; LIMIT / 2 + 1];
    for (messages, code) in [
        (vec![fragment(half, Data::Text, false), fragment(half, Data::Continue, true)], 1009),
        (vec![fragment(b"x", Data::Continue, true)], 1002),
        (vec![fragment(b"x", Data::Text, false), Message::text("x")], 1002),
        (vec![fragment(&[0xff], Data::Text, true)], 1008),
        (vec![Message::Close(None)], 1000),
    ] {
        let (mut ours, mut theirs) = pair(Role::Server).await;
        for message in messages {
            theirs.send(message).await.unwrap();
        }
        assert_eq!(receive(&mut ours).await.unwrap_err().code, code);
    }
}

#[test]
fn no_bytes_make_it_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut texts = 0;
    for _ in 0..20_000 {
        let likely = [0x81, 0x01, 0x80, 0x89, 0x88, 0, 1, 2, 126, 127, 0xff, random.u8(..)];
        let bytes = (0..24).filter_map(|_| random.choice(likely)).collect();
        let mut socket = Socket::new(Box::new(tokio::io::empty()), bytes, Role::Client, 8);
        while let Ok(Some(text)) = socket.next_text() {
            assert!(text.len() <= 8);
            texts += 1;
        }
    }
    assert!(texts > 100, "{texts}");
}
