//! Names, addresses, certificates and connections.

mod authority;
mod batch;
mod dial;
mod guard;
mod hosts;
mod http2;
mod linger;
mod origin;
mod parent;
mod pool;
mod settings;
mod socket;
mod spare;
pub mod tls;
mod windows;

pub use authority::{Authority, StoredAuthority};
pub use batch::Batched;
pub use dial::{Destination, Dialer, send_once};
pub use guard::AddrRange;
pub use hosts::{HostIndex, HostPattern};
pub use origin::{Origin, Scheme, Url};
pub use parent::{NoProxy, ProxyUrl};
pub use pool::{Download, Failure, Pool, Pooled};
pub use settings::{Tls, Upstream};
pub use socket::{Acceptor, Io, Socket, Stream};
pub use windows::Window;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

const RESPONSE_HEAD: u32 = 256 << 10;
