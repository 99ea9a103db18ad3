//! The ways to load a model: by name or by path, and blocking or not.

use std::path::Path;

use tallow_models::source::{Location, locate_path};

use super::{Model, ModelSpec, find};
use crate::engine::Engine;
use crate::error::catch_panic;
use crate::{Error, Options, Result};

impl Model {
    /// Loads a GGUF file, a transformers folder, or `owner/name[:quant]` from the hub. The [`Plan`](crate::Plan) is checked
    /// against memory before anything is allocated.
    pub fn load(model: &str, options: Options) -> Result<Model> {
        load_from(|options| find(model, options), options)
    }

    /// Loads a GGUF file or a transformers folder. The path need not be UTF-8, and is never taken for a name on the hub.
    pub fn open(path: impl AsRef<Path>, options: Options) -> Result<Model> {
        load_from(|_| Ok(locate_path(path.as_ref())?), options)
    }

    /// Like [`Model::load`], on a thread of its own, so that any async runtime may await it. If the future is dropped, the
    /// load runs to its end and the model is then freed.
    pub fn load_async(model: &str, options: Options) -> impl Future<Output = Result<Model>> + Send + use<> {
        let model = model.to_owned();
        on_own_thread(move || Model::load(&model, options))
    }

    /// Like [`Model::open`], as [`Model::load_async`] is like [`Model::load`].
    pub fn open_async<P: AsRef<Path>>(
        path: P,
        options: Options,
    ) -> impl Future<Output = Result<Model>> + Send + use<P> {
        let path = path.as_ref().to_owned();
        on_own_thread(move || Model::open(path, options))
    }
}

fn load_from(locate: impl FnOnce(&Options) -> Result<Location>, options: Options) -> Result<Model> {
    options.validate()?;
    let engine = Engine::for_host(&options)?;
    let location = locate(&options)?;
    ModelSpec::read(&location, options)?.load(engine)
}

async fn on_own_thread(load: impl FnOnce() -> Result<Model> + Send + 'static) -> Result<Model> {
    let (reply, loaded) = flume::bounded(1);
    let thread = std::thread::Builder::new().name("tallow-load".into());
    let started = thread.spawn(move || drop(reply.send(catch_panic(load))));
    started.map_err(|error| Error::Engine(format!("cannot start a thread to load the model: {error}.")))?;
    loaded.recv_async().await.map_err(|_| Error::engine_gone())?
}
