//! What `GET /events` streams.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::broadcast;

const BACKLOG: usize = 4096;

pub struct Event {
    pub kind: &'static str,
    /// The id of the question that it is about. Other events are for owners.
    pub question: Option<String>,
    pub data: Value,
}

/// Refusals have a channel of their own, so that an agent's flood of them cannot push out a question.
#[derive(Clone)]
pub struct Events([broadcast::Sender<Arc<Event>>; 2]);

impl Default for Events {
    fn default() -> Self {
        Self([(); 2].map(|()| broadcast::Sender::new(BACKLOG)))
    }
}

impl Events {
    pub const REFUSED: &str = "request.refused";

    /// `data` is made only if somebody listens.
    pub fn announce(&self, kind: &'static str, question: Option<&str>, data: impl FnOnce() -> Value) {
        let [news, refusals] = &self.0;
        let channel = if kind == Self::REFUSED { refusals } else { news };
        if channel.receiver_count() > 0 {
            let _ = channel.send(Arc::new(Event { kind, question: question.map(String::from), data: data() }));
        }
    }

    pub fn listen(&self, with_refusals: bool) -> Listener {
        let [news, refusals] = &self.0;
        Listener(news.subscribe(), with_refusals.then(|| refusals.subscribe()))
    }
}

pub struct Listener(broadcast::Receiver<Arc<Event>>, Option<broadcast::Receiver<Arc<Event>>>);

impl Listener {
    /// `None` once it has missed something other than refusals.
    pub async fn next(&mut self) -> Option<Arc<Event>> {
        let Self(news, Some(refusals)) = self else { return self.0.recv().await.ok() };
        loop {
            tokio::select! {
                biased;
                event = news.recv() => return event.ok(),
                event = refusals.recv() => if let Ok(event) = event { return Some(event) },
            }
        }
    }
}
