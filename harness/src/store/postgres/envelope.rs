//! Letters as they cross the database: sealed, and cut into parts that fit a notice.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use crypto_box::aead::Aead;
use crypto_box::{Nonce, PublicKey, SalsaBox, SecretKey};

/// The server takes 8,000 bytes of a notice, and its heading needs some.
const PART_BYTES: usize = 7900;
/// Above the largest batch of letters in base64, and all that a forger can make us hold.
const MAX_ENVELOPE_BYTES: usize = 96 << 20;
/// JSON never holds it.
const BETWEEN_LETTERS: &str = "\0";

/// A process, with the key that only it holds.
pub(super) struct Keys {
    id: u64,
    secret: SecretKey,
}

impl Keys {
    pub(super) fn new() -> Self {
        Self { id: rand::random::<u64>() >> 1, secret: SecretKey::from_bytes(rand::random()) }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn public_key(&self) -> [u8; 32] {
        self.secret.public_key().to_bytes()
    }

    pub(super) fn channel_to(&self, peer: u64, public_key: &[u8]) -> Option<Channel> {
        let seal = SalsaBox::new(&PublicKey::from_slice(public_key).ok()?, &self.secret);
        Some(Channel {
            seal,
            sent: Tally { sender: self.id, count: 0 },
            received: Tally { sender: peer, count: 0 },
        })
    }
}

/// Between this process and one other. A nonce is the sender and its count of envelopes, and is
/// not sent. So an envelope opens once, in its turn, and only for its receiver.
pub(super) struct Channel {
    seal: SalsaBox,
    sent: Tally,
    received: Tally,
}

/// How many envelopes one end has sent.
struct Tally {
    sender: u64,
    count: u64,
}

impl Tally {
    fn nonce(&self) -> Nonce {
        [self.sender, self.count, 0].into_iter().flat_map(u64::to_be_bytes).collect()
    }
}

impl Channel {
    /// Each part is `<sender> <parts after it> <base64>`. No two are equal, or the server would
    /// merge them.
    pub(super) fn seal(&mut self, letters: &[&str]) -> Option<Vec<String>> {
        let sealed =
            self.seal.encrypt(&self.sent.nonce(), letters.join(BETWEEN_LETTERS).as_bytes());
        self.sent.count += 1;
        let text = BASE64.encode(sealed.ok()?);
        let parts = text.as_bytes().chunks(PART_BYTES).rev().enumerate().rev();
        Some(
            parts
                .map(|(after, part)| {
                    format!("{} {after} {}", self.sent.sender, part.escape_ascii())
                })
                .collect(),
        )
    }

    pub(super) fn open(&mut self, envelope: &str) -> Option<Vec<String>> {
        let sealed = BASE64.decode(envelope).ok()?;
        let letters = self.seal.decrypt(&self.received.nonce(), sealed.as_slice()).ok()?;
        self.received.count += 1;
        Some(String::from_utf8(letters).ok()?.split(BETWEEN_LETTERS).map(str::to_owned).collect())
    }
}

/// The notices of one transaction arrive together, so there is one envelope under way at most.
#[derive(Default)]
pub(super) struct Parts {
    /// The backend that sent the last part, and how many were to come after it.
    last: (i32, usize),
    text: String,
}

impl Parts {
    /// With its last part, gives an envelope and who it claims to be from.
    pub(super) fn add(&mut self, backend: i32, part: &str) -> Option<(u64, String)> {
        let mut words = part.splitn(3, ' ');
        let sender = words.next()?.parse().ok()?;
        let after = words.next()?.parse::<usize>().ok()?;
        let goes_on = self.last == (backend, after.checked_add(1)?);
        if !goes_on || self.text.len() > MAX_ENVELOPE_BYTES {
            self.text = String::new();
        }
        self.last = (backend, after);
        self.text += words.next()?;
        (after == 0).then(|| (sender, std::mem::take(&mut self.text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn linked(a: &Keys, b: &Keys) -> (Channel, Channel) {
        (a.channel_to(b.id, &b.public_key()).unwrap(), b.channel_to(a.id, &a.public_key()).unwrap())
    }

    fn joined(parts: &[String]) -> String {
        let mut joiner = Parts::default();
        // An envelope that a forger left unfinished.
        assert_eq!(joiner.add(9, &format!("1 {} AAAA", parts.len())), None);
        parts.iter().find_map(|part| joiner.add(1, part)).unwrap().1
    }

    #[test]
    fn an_envelope_opens_once_and_only_for_its_receiver() {
        let [a, b, forger] = [(); 3].map(|()| Keys::new());
        let (mut at_a, mut at_b) = linked(&a, &b);
        let letters = ["x".repeat(30_000), "\"é\"".to_owned()];
        let parts = at_a.seal(&[&letters[0], &letters[1]]).unwrap();
        assert!(parts.len() == 6 && parts.iter().all(|part| part.len() < 8000));
        let envelope = joined(&parts);

        let mut forged = Keys { id: a.id, ..forger }.channel_to(b.id, &b.public_key()).unwrap();
        assert_eq!(at_b.open(&joined(&forged.seal(&["1"]).unwrap())), None);
        assert_eq!(at_a.open(&envelope), None, "sent back");
        assert_eq!(at_b.open(&envelope[4..]), None, "cut");
        assert_eq!(at_b.open(&envelope).unwrap(), letters);
        assert_eq!(at_b.open(&envelope), None, "replayed");
        assert_eq!(at_b.open(&joined(&at_a.seal(&["2"]).unwrap())).unwrap(), ["2"]);
    }
}
