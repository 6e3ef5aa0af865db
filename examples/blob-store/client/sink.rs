//! The file that a get writes.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::protocol::{Error, Result};

pub struct Sink {
    file: Arc<File>,
    /// What the user called it.
    name: PathBuf,
    /// `None` for a device, a pipe or a descriptor, which is written directly.
    draft: Option<Draft>,
}

/// A file that becomes `target` once it is whole, and is removed if this is dropped first.
struct Draft {
    path: PathBuf,
    target: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

fn unwritable(name: &Path, error: io::Error) -> Error {
    format!("cannot write {}: {error}", name.display()).into()
}

impl Sink {
    pub async fn create(name: &Path) -> Result<Self> {
        let owned = name.to_owned();
        let opened = spawn_blocking(move || open(&owned)).await?;
        let (file, draft) = opened.map_err(|error| unwritable(name, error))?;
        Ok(Self { file: file.into(), name: name.into(), draft })
    }

    /// Whether nobody sees what is written until the end.
    pub fn is_temporary(&self) -> bool {
        self.draft.is_some()
    }

    /// It blocks. The draft stays with `self`, so it is removed even while a write is stuck.
    pub fn writer(&self) -> impl FnMut(&[u8]) -> Result<()> + use<> {
        let (mut file, name) = (self.file.clone(), self.name.clone());
        move |bytes| file.write_all(bytes).map_err(|error| unwritable(&name, error))
    }

    pub async fn finish(self) -> Result<()> {
        let Some(draft) = self.draft else { return Ok(()) };
        let renamed = spawn_blocking(move || fs::rename(&draft.path, &draft.target)).await?;
        renamed.map_err(|error| unwritable(&self.name, error))
    }
}

fn open(name: &Path) -> io::Result<(File, Option<Draft>)> {
    let old = match fs::metadata(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        other => Some(other?),
    };
    let target = match (behind_links(name)?, &old) {
        (Some(target), old) if old.as_ref().is_none_or(Metadata::is_file) => target,
        (_, Some(old)) => return Ok((open_directly(name, old)?, None)),
        (_, None) => return Err(ErrorKind::NotFound.into()),
    };
    let (file, draft) = draft_for(target)?;
    old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
    Ok((file, Some(draft)))
}

/// The name to replace. `None` if it stands for a descriptor, as `/dev/stdout` does even when that is a file.
fn behind_links(name: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(name)?;
    while let Ok(next) = fs::read_link(&path) {
        path.pop();
        if fs::canonicalize(&path)?.starts_with("/proc") {
            return Ok(None);
        }
        path.push(next);
    }
    Ok(Some(path))
}

fn open_directly(name: &Path, it: &Metadata) -> io::Result<File> {
    // Opening stdout anew would not share its position, and fails if it is a socket.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if stdout.metadata().is_ok_and(|ours| (ours.dev(), ours.ino()) == (it.dev(), it.ino())) {
        return Ok(stdout);
    }
    File::options().write(true).append(it.is_file()).open(name)
}

/// Beside the target, for a rename cannot cross file systems.
fn draft_for(target: PathBuf) -> io::Result<(File, Draft)> {
    loop {
        // A new hasher has random keys.
        let random = RandomState::new().hash_one(());
        let path = target.with_file_name(format!(".blob-store-{random:016x}"));
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => return Ok((file?, Draft { path, target })),
        }
    }
}
