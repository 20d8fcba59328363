//! The store's one thread.

use std::{
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    error::{IoContext, Result},
    store::Tiers,
    tier::{Scrub, Tier},
};

/// How often the idle background thread looks for work.
const TICK: Duration = Duration::from_millis(100);

/// The thread that writes back, scrubs and shrinks tiers. It ends when its channel closes.
pub(crate) struct Background(Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>);

impl Background {
    pub fn start(tiers: Arc<Tiers>) -> Result<Self> {
        let mut unsettled = tiers.all.clone();
        unsettled.retain(stays_unsettled);
        let in_memory = tiers.all.iter().filter(|tier| !tier.is_disk());
        let mut scrubs: Vec<_> = in_memory.cloned().map(Scrub::new).collect();
        let (running, stopped) = mpsc::channel();
        let run_dir = tiers.run_dir.clone();
        let thread = thread::Builder::new().name("write-back".into()).spawn(move || {
            let mut pause = TICK;
            while stopped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                pause = if tiers.write_back_if_due() { Duration::ZERO } else { TICK };
                if pause == TICK {
                    scrubs.iter_mut().for_each(Scrub::step);
                }
                unsettled.retain(stays_unsettled);
            }
        });
        Ok(Self(Mutex::new(Some((running, thread.at(&run_dir)?)))))
    }

    pub fn stop(&self) {
        let Some((running, thread)) = self.0.lock().take() else { return };
        drop(running);
        if thread.join().is_err() {
            tracing::error!("the write-back thread panicked");
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

fn stays_unsettled(tier: &Arc<Tier>) -> bool {
    let settled = tier.settle().inspect_err(|error| {
        tracing::error!(tier = %tier.config.name, %error, "cannot resize a DRAM tier");
    });
    matches!(settled, Ok(false))
}
