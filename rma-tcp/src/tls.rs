//! TLS 1.3 that a shared secret alone authenticates.
//!
//! Both sides derive two Ed25519 keys from the connection's secret, one for each role. Each side presents
//! its own as a raw public key (RFC 7250), and accepts only the other. So there are no certificates, and
//! the traffic keys come from a fresh key exchange, which a later leak of the secret does not reveal.

use std::io::{self, BufRead, IoSlice, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rma_core::handshake::Proof;
use rma_core::stream::Source;
use rustix::net::{RecvFlags, SendFlags};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::stream::{End, unless_blocked};

/// The most plaintext in one record.
const RECORD: usize = 16 << 10;
/// The most bytes that one call encrypts or decrypts.
const AT_ONCE: usize = 8 * RECORD;
/// What [`Tls::read`] needs: for its plaintext, which may begin with an earlier call's record, and its ciphertext.
pub(crate) const ROOM: usize = 2 * (AT_ONCE + RECORD);
/// What precedes the seed of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

fn derive_key(secret: &[u8; 32], role: &[u8]) -> Result<CertifiedKey, Error> {
    let seed = Proof::new(secret, &[b"rma-tls ", role]).into_bytes();
    let key = ring::sign::any_eddsa_type(&[PKCS8_PREFIX, &seed].concat().into())?;
    let public = key.public_key().expect("an Ed25519 key has one").to_vec();
    Ok(CertifiedKey::new(vec![public.into()], key))
}

/// Accepts one public key.
#[derive(Debug)]
struct Pinned {
    key: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Pinned {
    fn check<T>(&self, presented: &CertificateDer<'_>, verified: T) -> Result<T, Error> {
        (*presented == self.key).then_some(verified).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! verifies_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = self.key.as_ref().into();
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &key,
                signature,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented, ServerCertVerified::assertion())
    }

    verifies_signatures!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented, ClientCertVerified::assertion())
    }

    verifies_signatures!();
}

pub(crate) struct Tls(Connection);

impl Tls {
    pub(crate) fn new(secret: &[u8; 32], is_client: bool) -> Result<Self, Error> {
        let (client, server) = (derive_key(secret, b"client")?, derive_key(secret, b"server")?);
        let (ours, theirs) = if is_client { (client, server) } else { (server, client) };
        Self::with_keys(ours, theirs, is_client)
    }

    fn with_keys(
        ours: CertifiedKey,
        mut theirs: CertifiedKey,
        is_client: bool,
    ) -> Result<Self, Error> {
        // rustls prefers aws-lc, which spends some 50 ms on gathering entropy in a process's first handshake.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
            ..ring::default_provider()
        });
        let algorithms = provider.signature_verification_algorithms;
        let (pinned, versions) = (
            Arc::new(Pinned { key: theirs.cert.remove(0), algorithms }),
            [&rustls::version::TLS13],
        );
        let mut connection: Connection = if is_client {
            let mut config = ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&versions)?
                .dangerous()
                .with_custom_certificate_verifier(pinned)
                .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                    ours.into(),
                )));
            (config.resumption, config.enable_sni) = (Resumption::disabled(), false);
            let unused_name = std::net::Ipv4Addr::UNSPECIFIED.into();
            ClientConnection::new(config.into(), unused_name)?.into()
        } else {
            let mut config = ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&versions)?
                .with_client_cert_verifier(pinned)
                .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(ours.into())));
            config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            ServerConnection::new(config.into())?.into()
        };
        // `write` bounds what is buffered.
        connection.set_buffer_limit(None);
        Ok(Self(connection))
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Whether ciphertext waits for the socket.
    pub(crate) fn has_backlog(&self) -> bool {
        self.0.wants_write()
    }

    fn flush(&mut self, fd: BorrowedFd<'_>) -> Result<(), End> {
        if self.has_backlog() {
            let sent = self.0.write_tls(&mut Writer(fd));
            unless_blocked(sent.map_err(|error| {
                rustix::io::Errno::from_io_error(&error).expect("`Writer` has no other errors")
            }))?;
        }
        Ok(())
    }

    /// Encrypts and sends the start of `sources` unless there is a backlog. Returns how many bytes it has taken.
    pub(crate) fn write(
        &mut self,
        fd: BorrowedFd<'_>,
        sources: &[Source<'_>],
    ) -> Result<usize, End> {
        self.flush(fd)?;
        if self.has_backlog() || self.is_handshaking() {
            return Ok(0);
        }
        // rustls takes slices, which lent memory cannot be.
        let (mut record, mut filled, mut taken) = ([0; RECORD], 0, 0);
        for mut source in sources.iter().copied() {
            while source.len() > 0 && taken < AT_ONCE {
                filled += source.drain_into(&mut record[filled..]);
                if filled == RECORD {
                    self.0.writer().write_all(&record).map_err(End::tls)?;
                    (taken, filled) = (taken + RECORD, 0);
                }
            }
        }
        self.0.writer().write_all(&record[..filled]).map_err(End::tls)?;
        self.flush(fd).map(|()| taken + filled)
    }

    /// Decrypts what the socket has into the start of `room`, and keeps only an unfinished record.
    /// Returns the length of the plaintext, or `None` if the socket had nothing.
    pub(crate) fn read(
        &mut self,
        fd: BorrowedFd<'_>,
        room: &mut [u8],
    ) -> Result<Option<usize>, End> {
        let (plain, cipher) = room[..ROOM].split_at_mut(ROOM - AT_ONCE);
        let received = rustix::net::recv(fd, &mut *cipher, RecvFlags::empty()).map(|(len, _)| len);
        let Some(received) = unless_blocked(received)? else { return Ok(None) };
        let (mut cipher, mut len) = (&cipher[..received], 0);
        loop {
            if self.0.read_tls(&mut cipher).map_err(End::tls)? == 0 {
                return Err(End::Socket(None));
            }
            let mut left =
                self.0.process_new_packets().map_err(End::tls)?.plaintext_bytes_to_read();
            while left > 0 {
                let mut reader = self.0.reader();
                let part = reader.fill_buf().map_err(End::tls)?;
                let end = len + part.len();
                plain[len..end].copy_from_slice(part);
                reader.consume(end - len);
                (left, len) = (left - (end - len), end);
            }
            if cipher.is_empty() {
                return Ok(Some(len));
            }
        }
    }
}

/// A socket that raises no `SIGPIPE`.
struct Writer<'a>(BorrowedFd<'a>);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(rustix::net::sendmsg(self.0, slices, &mut Default::default(), SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// What a server reads of a client's "hello", after a handshake between the two.
    fn converse(client: Tls, server: Tls) -> Result<Vec<u8>, End> {
        let (sockets, mut room) =
            (<[UnixStream; 2]>::from(UnixStream::pair().unwrap()), vec![0; ROOM]);
        sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        let mut sides = [client, server];
        for _ in 0..3 {
            for (tls, socket) in sides.iter_mut().zip(&sockets) {
                tls.read(socket.as_fd(), &mut room)?;
                tls.flush(socket.as_fd())?;
            }
        }
        sides[0].write(sockets[0].as_fd(), &[b"hello"[..].into()])?;
        let len = sides[1].read(sockets[1].as_fd(), &mut room)?;
        Ok(room[..len.unwrap_or(0)].to_vec())
    }

    #[test]
    fn only_the_same_secret_makes_a_connection() {
        let tls = |secret, is_client| Tls::new(&[secret; 32], is_client).unwrap();
        assert_eq!(converse(tls(1, true), tls(1, false)).unwrap(), b"hello");
        assert!(matches!(converse(tls(1, true), tls(2, false)), Err(End::Fault(_))));
    }

    #[test]
    fn each_side_checks_the_key_of_the_other() {
        let key = |secret, role: &[u8]| derive_key(&[secret; 32], role).unwrap();
        for [client, server] in [[2, 1], [1, 2]] {
            let client = Tls::with_keys(key(client, b"client"), key(1, b"server"), true).unwrap();
            let server = Tls::with_keys(key(server, b"server"), key(1, b"client"), false).unwrap();
            assert!(matches!(converse(client, server), Err(End::Fault(_))));
        }
    }
}
