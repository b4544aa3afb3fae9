//! Host lists that agents have narrowed for themselves.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::{ArcSwap, Guard};
use foldhash::HashMap;

use crate::net::HostPattern;
use crate::policy::Narrowed;
use crate::store::{Store, Topic};

pub struct Narrowings {
    store: Arc<Store>,
    by_agent: ArcSwap<HashMap<String, Narrowed>>,
    writing: tokio::sync::Mutex<()>,
}

impl Narrowings {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let narrowings = Self { store, by_agent: ArcSwap::default(), writing: Default::default() };
        narrowings.reload().await.map(|()| narrowings)
    }

    pub async fn reload(&self) -> Result<()> {
        let mut by_agent = HashMap::<String, Narrowed>::default();
        for (agent, subject, hosts) in
            sqlx::query_as::<_, (_, _, String)>("SELECT agent, subject, hosts FROM narrowings")
                .fetch_all(&self.store.db)
                .await?
        {
            by_agent.entry(agent).or_default().insert(subject, serde_json::from_str(&hosts)?);
        }
        self.by_agent.store(by_agent.into());
        Ok(())
    }

    pub fn by_agent(&self) -> Guard<Arc<HashMap<String, Narrowed>>> {
        self.by_agent.load()
    }

    pub fn agents_that_narrowed(&self, subject: &str) -> Vec<String> {
        self.by_agent().iter().filter(|(_, own)| own.contains_key(subject)).map(|(agent, _)| agent.clone()).collect()
    }

    /// `None` goes back to the owner's list.
    pub async fn set(&self, agent: &str, subject: &str, hosts: Option<Vec<HostPattern>>) -> Result<()> {
        let _turn = self.writing.lock().await;
        let mut writing = self.store.write().await?;
        let mut by_agent = HashMap::clone(&self.by_agent.load());
        let own = by_agent.entry(agent.into()).or_default();
        let query = match hosts {
            Some(hosts) => {
                let upsert = "INSERT INTO narrowings (agent, subject, hosts) VALUES ($1, $2, $3) ON CONFLICT (agent, subject) DO UPDATE SET hosts = $3";
                let query = sqlx::query(upsert).bind(agent).bind(subject).bind(serde_json::to_string(&hosts)?);
                own.insert(subject.into(), hosts);
                query
            }
            None => {
                own.remove(subject);
                sqlx::query("DELETE FROM narrowings WHERE agent = $1 AND subject = $2").bind(agent).bind(subject)
            }
        };
        query.execute(writing.db()).await?;
        writing.tell(Topic::Narrowings, "").await?;
        writing.commit().await.map(|_hold| self.by_agent.store(by_agent.into()))
    }
}
