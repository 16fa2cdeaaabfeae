//! The process that an agent starts as its MCP server.

use std::io;
use std::path::Path;

use tokio::io::{AsyncWriteExt, copy, stdin, stdout};
use tokio::net::UnixStream;

pub(super) const SECRET_VARIABLE: &str = "BRIDGE_TOOLS_TICKET";

/// Until either side closes.
pub(crate) async fn run(socket: &Path) -> io::Result<()> {
    let secret = std::env::var(SECRET_VARIABLE).map_err(io::Error::other)?;
    let (mut from_bridge, mut to_bridge) = UnixStream::connect(socket).await?.into_split();
    to_bridge.write_all(secret.as_bytes()).await?;
    tokio::spawn(async move { copy(&mut stdin(), &mut to_bridge).await });
    copy(&mut from_bridge, &mut stdout()).await.map(drop)
}
