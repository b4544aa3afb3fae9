//! A store with every kind of record, and the check that each still works.

use http::Response;

use super::*;
use crate::webhook;

const POLICY: &str = "[agents.idle]

[connections.api]
hosts = ['api.test', 'other.test']
secret = 'KEPT'
rules = [{ methods = 'GET', action = 'allow' }, { name = 'spend', methods = 'POST', action = 'ask' }, \
         { name = 'edit', methods = 'PUT', action = 'ask' }]

[connections.signed_in]
hosts = 'signed.api.test'
secret = 'CLIENT'
default = 'allow'
auth = { oauth2 = { token_url = 'https://id.api.test/token' } }
";

/// The servers that such a home talks to.
pub struct Peers {
    /// Also the token endpoint, which trades `refresh-N` for the tokens numbered N + 1.
    origin: Origin,
    /// Accepts no callback, so that they stay in the store.
    receiver: Origin,
}

impl Peers {
    pub async fn start() -> Self {
        let origin = Origin::answering(Speaks::Http1, |seen| {
            let form = form_urlencoded::parse(&seen.body).find(|(name, _)| name == "refresh_token");
            let Some((_, token)) = form else { return Response::new(full("ok")) };
            let next = token.strip_prefix("refresh-").unwrap().parse::<u32>().unwrap() + 1;
            let tokens = json!({
                "access_token": format!("access-token-{next}"), "refresh_token": format!("refresh-{next}"),
                "token_type": "Bearer", "expires_in": 3600,
            });
            Response::builder().header("content-type", "application/json").body(full(tokens.to_string())).unwrap()
        });
        let refuse = |_: &Seen| Response::builder().status(500).body(full("")).unwrap();
        Self { origin: origin.await, receiver: Origin::answering(Speaks::ClearText, refuse).await }
    }

    /// Without a policy or a store.
    pub fn empty_home(&self) -> Home {
        let webhook = format!("webhook = {{ url = 'http://{}/', secret = 'WEBHOOK_KEY' }}", self.receiver.addr);
        let home = Home::new("").reaching(self.origin.addr).without_library_logs();
        fs::remove_file(home.path("policies/main.toml")).unwrap();
        fs::create_dir(home.path("state")).unwrap();
        home.settings(&format!("[approvals]\nhold = '10ms'\nexpire = '3650d'\n{webhook}"))
    }

    /// A stopped server, and what [`Self::check`] needs to know of its records.
    pub async fn filled(&self) -> (Keyward, Value) {
        let home = self.empty_home();
        home.write("policies/main.toml", POLICY);
        let mut keyward = home.serve().await;
        for (key, value) in [("KEPT", SECRET), ("REMOVED", "removed-value"), ("WEBHOOK_KEY", webhook::KEY)] {
            keyward.set_secret(key, value).await;
        }
        let client = json!({"CLIENT_ID": "made-up", "CLIENT_SECRET": OTHER_SECRET, "REFRESH_TOKEN": "refresh-0"});
        keyward.admin("POST /secrets", json!({"key": "CLIENT", "variables": client})).await.ok();
        keyward.admin("DELETE /secrets/REMOVED", Value::Null).await.ok();
        keyward.admin("PUT /suspensions/agent:idle", Value::Null).await.ok();
        let member = keyward.token_for("member", Some("oncall@corp.example")).await;

        let agent = keyward.lease(json!({"agent": "default", "conversationId": "chat", "ttl": "3650d"})).await;
        agent.get("https://signed.api.test/").await.ok();
        agent.get("/used").await.ok();
        let narrower = json!({"guard": true, "hosts": ["api.test"]}).to_string();
        let narrowing = request("PUT", "http://keyward.internal/secrets/hosts/api").body(full(narrower));
        agent.send(narrowing.header("content-type", "application/json")).await.ok();
        let released = keyward.ask(&agent, request("PUT", "/released")).await;
        let yes = json!({"decision": "allow", "lasts": "conversation"});
        keyward.admin(&format!("POST /approvals/{}", text(&released["id"])), yes).await.ok();
        let question = keyward.ask(&agent, post("/refunds", "ten")).await;
        keyward.revoke(&keyward.agent).await;

        let known = json!({
            "lease": agent.token, "revokedLease": keyward.agent.token, "ca": agent.ca, "member": member,
            "question": question["id"],
        });
        keyward.server.stop(Signal::TERM).await;
        (keyward, known)
    }

    /// Serves a home that holds the records, and uses each.
    pub async fn check(&self, home: Home, known: &Value) -> Keyward {
        // No test waits for a callback's next attempt.
        with_store(&home, "db.execute('UPDATE deliveries SET due_at = 0')").await;
        let earlier = self.receiver.seen().len();
        let keyward = home.serve().await;
        let is_delivered = |seen: &Seen| webhook::parsed(seen)["data"]["id"] == known["question"];
        eventually("the callback", async || self.receiver.seen()[earlier..].iter().any(is_delivered).then_some(()))
            .await;
        assert_contains(&read(&keyward, "/secrets/inventory").await.to_string(), "api.test/used");
        assert_contains(&read(&keyward, "/changes").await.to_string(), "REMOVED");
        assert_contains(&keyward.status().await.to_string(), "agent:idle");

        let mut agent = keyward.agent.clone();
        assert_eq!(agent.ca, text(&known["ca"]));
        agent.token = Some(text(&known["revokedLease"]).into());
        agent.get_absolute("https://api.test/").await.refused(407, "proxy_auth_required");
        agent.token = Some(text(&known["lease"]).into());
        agent.get("/").await.ok();
        assert_eq!(self.origin.last().authorization(), bearer(SECRET));
        agent.get("https://signed.api.test/").await.ok();
        assert_eq!(self.origin.last().authorization(), bearer("access-token-2"), "the grant has the later token");
        agent.send(request("PUT", "/released")).await.ok();

        let question = keyward.question().await;
        assert_eq!(question["id"], known["question"]);
        let body = format!("GET /approvals/{}/body", text(&question["id"]));
        assert_eq!(keyward.admin_as(Some(text(&known["member"])), "GET /orgs", Value::Null).await.status, 200);
        assert_eq!(keyward.admin(&body, Value::Null).await.ok().text(), "ten");
        keyward.answer(&question, "allow").await.ok();
        agent.send(post("/refunds", "ten")).await.ok();

        assert_ne!(agent.get("https://other.test/").await.status, 200, "the agent narrowed its hosts");
        keyward.admin("POST /secrets/REMOVED/restore", Value::Null).await.ok();
        assert_eq!(revealed(&keyward, "REMOVED").await, "removed-value");
        keyward
    }
}
