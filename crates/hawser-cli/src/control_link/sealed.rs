//! A connection between a daemon and its parent in the tree. It carries what ssh otherwise would, so it is encrypted.

use std::io;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use hawser_boot::wire;
use hawser_net::wire_up::Secret;
use hawser_sys::random::random_bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::framed::Framed;
use crate::poller::Poller;

type Nonce = [u8; 24];

pub struct Sealed {
    wire: Framed,
    cipher: XChaCha20Poly1305,
}

impl Sealed {
    pub fn new(wire: Framed, secret: &Secret) -> Sealed {
        Sealed { wire, cipher: XChaCha20Poly1305::new(&hmac_sha256::HMAC::mac("tree", secret).into()) }
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        self.wire.watch(poller, label);
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let (nonce, plain): (Nonce, _) = (random_bytes()?, postcard::to_allocvec(message));
        let sealed = self.cipher.encrypt(&nonce.into(), &plain.map_err(io::Error::other)?[..]);
        self.wire.send(&(nonce, ByteBuf::from(sealed.map_err(|_| io::ErrorKind::InvalidInput)?)));
        self.wire.flush();
        Ok(())
    }

    /// Writes and reads what it can. After an error the connection is of no more use.
    pub fn attend<Message: DeserializeOwned>(&mut self) -> io::Result<Vec<Message>> {
        self.wire.flush();
        self.wire.fill();
        let mut messages = Vec::new();
        while let Some((nonce, sealed)) = self.wire.take::<(Nonce, ByteBuf)>()? {
            let plain = self.cipher.decrypt(&nonce.into(), &sealed[..]);
            messages.push(wire::decode(&plain.map_err(|_| io::ErrorKind::InvalidData)?)?);
        }
        if self.wire.is_open() { Ok(messages) } else { Err(self.wire.why_closed()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_message_is_unreadable_on_its_way_and_opens_only_with_the_secret() {
        let pair = |secret| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            (Sealed::new(Framed::new(ours.into(), None, 1000).unwrap(), &[secret; 32]), theirs)
        };
        let ((mut sender, mut tap), mut bytes) = (pair(1), Vec::new());
        sender.send(&"a rank's output").unwrap();
        drop(sender);
        tap.read_to_end(&mut bytes).unwrap();
        assert!(memchr::memmem::find(&bytes, b"output").is_none());
        let open = |secret| {
            let (mut receiver, mut feed) = pair(secret);
            feed.write_all(&bytes).unwrap();
            receiver.attend::<String>().ok()
        };
        assert_eq!([open(1), open(2)], [Some(vec!["a rank's output".into()]), None]);
    }
}
