//! The program's reference to an engine, through one world or one connection.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::group::Group;
use rma_core::matching::{Pattern, Tag, world};

use super::stall::StallWatch;
use super::{Engine, Opener};
use crate::engine::driver::Parts;

/// Translates a world's ranks to ranks in the job, which are all that the engine knows. The endpoint shuts
/// down when the last reference to the job's handle is dropped.
pub(crate) struct Handle {
    pub(crate) engine: Arc<Engine>,
    pub(crate) group: Arc<Group>,
    /// The number of the world, and of its collective context.
    pub(crate) context: u64,
    /// The job's handle, if this handle is for a split world or a connection.
    job: Option<Arc<Handle>>,
    pub(crate) connection: Option<Rank>,
    /// The threads that end with the endpoint. Only the job's handle has any.
    _stall_watch: Option<StallWatch>,
    #[cfg(feature = "metrics")]
    export: std::sync::OnceLock<super::export::Export>,
}

impl Handle {
    pub(crate) fn start(parts: Parts, opener: Option<Opener>) -> Result<Arc<Self>> {
        let (group, context) = (parts.identity.job(), parts.context);
        let engine = Engine::new(parts, opener, Weak::new())?;
        let watch = engine
            .settings
            .stall_warn
            .map(|limit| StallWatch::start(&engine, limit))
            .transpose()?;
        let mut this = Self::new(engine, group, context, None, None);
        this._stall_watch = watch;
        Ok(Arc::new(this))
    }

    fn new(
        engine: Arc<Engine>,
        group: Arc<Group>,
        context: u64,
        job: Option<Arc<Self>>,
        connection: Option<Rank>,
    ) -> Self {
        Self {
            engine,
            group,
            context,
            job,
            connection,
            _stall_watch: None,
            #[cfg(feature = "metrics")]
            export: Default::default(),
        }
    }

    /// Makes the handle of a world that has been split off this one.
    pub(crate) fn split_off(self: &Arc<Self>, context: u64, group: Group) -> Arc<Self> {
        let (engine, group) = (self.engine.clone(), Arc::new(group));
        engine.lock().collectives().open_world(context, &group);
        Arc::new(Self::new(engine, group, context, Some(self.job().clone()), None))
    }

    /// Makes the only handle of the connection that has the rank `peer`.
    pub(crate) fn connect(self: &Arc<Self>, peer: Rank) -> Arc<Self> {
        let job = self.job().clone();
        job.export_metrics();
        let (engine, group) = (job.engine.clone(), job.group.clone());
        Arc::new(Self::new(engine, group, world::CONNECTION, Some(job), Some(peer)))
    }

    pub(crate) fn job(self: &Arc<Self>) -> &Arc<Self> {
        self.job.as_ref().unwrap_or(self)
    }

    /// Starts the export, if the feature is on. An endpoint needs none until it has a connection or a call.
    pub(crate) fn export_metrics(self: &Arc<Self>) {
        #[cfg(feature = "metrics")]
        if !self.is_inherited() {
            self.job().export.get_or_init(|| super::export::Export::start(&self.engine));
        }
    }

    pub(crate) fn is_whole_job(&self) -> bool {
        self.job.is_none()
    }

    #[inline(always)]
    pub(crate) fn shares_engine(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.engine, &other.engine)
    }

    #[inline(always)]
    pub(crate) fn tag(&self, value: u64) -> Tag {
        Tag { value, world: self.context }
    }

    #[inline(always)]
    pub(crate) fn any_source(&self, tag: u64) -> Pattern {
        Pattern::new(self.tag(tag), None)
    }

    /// The number in the job of this world's `rank`.
    #[inline(always)]
    pub(crate) fn member(&self, rank: usize) -> Result<Rank> {
        let size = self.group.size as usize;
        if rank < size {
            Ok(self.group.member(rank as Rank))
        } else {
            Err(Cause::NoSuchRank { rank, size }.into())
        }
    }

    /// This world's number for `rank`, a rank in the job that has been reached through this world.
    #[inline(always)]
    pub(crate) fn place_of(&self, rank: Rank) -> usize {
        self.group.place_of(rank).unwrap_or(rank) as usize
    }
}

impl Deref for Handle {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        match (&self.job, self.connection) {
            (None, _) => self.lock().shutdown().leave(),
            (_, Some(peer)) => {
                let mut state = self.lock();
                // A panic has cut the exchange short, so the peer must not see an orderly close.
                if std::thread::panicking() {
                    state.base.give_up(peer);
                }
                state.connections().release_connection(peer);
            }
            (_, None) => self.lock().collectives().drop_world(self.context, None),
        }
    }
}
