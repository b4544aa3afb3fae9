//! Scopes: switches, logins, tools, resources, and what the admin API says of them.

use rustix::process::Signal;

use crate::bundles::{as_owner, raw};
use crate::support::*;

const AGENTS: [&str; 4] = ["scout", "clerk", "seller", "rival"];
const OFF: &str = "off";
const ORG: &str = "org-login-value";
const TEAM: &str = "team-login-value";

const TREE: &str = "
[orgs.acme]
[orgs.other]
[teams.research]
org = 'acme'
[teams.sales]
org = 'acme'
[teams.rivals]
org = 'other'
[agents.scout]
team = 'research'
[agents.clerk]
team = 'research'
[agents.seller]
team = 'sales'
[agents.rival]
team = 'rivals'

[connectors.forge]
hosts = ['api.test']
cross_resource = ['/search']
rules = [
  { name = 'read', methods = 'GET', action = 'allow' },
  { name = 'write', methods = 'POST', action = 'allow' },
  { name = 'merge', methods = 'POST', paths = '/merge', action = 'allow' },
]

[connections.shared]
connector = 'forge'
secret = 'ORG_KEY'
scope = 'org:acme'
";

const OWN_LOGIN: &str = "[connections.own]\nconnector = 'forge'\nsecret = 'TEAM_KEY'\nscope = 'team:research'\n";
const BOOK: &str = "[resources.book]\nconnector = 'forge'\nscope = 'org:acme'\npaths = ['/{book,book.git}/**']
access = { 'org:acme' = 'read', 'team:research' = 'write', 'agent:clerk' = 'none' }\n";

async fn start(rest: &str) -> (Origin, Keyward, Vec<Sandbox>) {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &format!("{TREE}{rest}")).await;
    keyward.set_secret("ORG_KEY", ORG).await;
    keyward.set_secret("TEAM_KEY", TEAM).await;
    let mut agents = Vec::new();
    for agent in AGENTS {
        agents.push(keyward.lease(json!({"agent": agent})).await);
    }
    (origin, keyward, agents)
}

async fn bind(keyward: &Keyward, scope: &str, item: &str, setting: Value) -> Reply {
    let binding = json!({"scope": scope, "item": item, "enabled": setting != false, "connection": setting.as_str()});
    keyward.admin("PUT /bindings", binding).await
}

/// The key that reaches the origin for each agent.
async fn keys(origin: &Origin, agents: &[Sandbox]) -> Vec<String> {
    let mut keys = Vec::new();
    for agent in agents {
        keys.push(match agent.get("/").await.status {
            200 => origin.last().authorization().replace("Bearer ", ""),
            403 => OFF.into(),
            status => status.to_string(),
        });
    }
    keys
}

async fn statuses(agents: &[Sandbox], call: impl Fn() -> Call) -> Vec<u16> {
    futures_util::future::join_all(agents.iter().map(async |agent| agent.send(call()).await.status)).await
}

async fn sentences(keyward: &Keyward) -> Vec<String> {
    let listing = keyward.admin("GET /changes?limit=100", Value::Null).await.ok().json();
    listing["changes"].as_array().unwrap().iter().map(|change| change["sentence"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn the_five_patterns_hold_by_file_and_through_bindings() {
    let (org, team, scout) = ("org:acme", "team:research", "agent:scout");
    let patterns = [
        ("enable downward", "", vec![(org, json!(true))], [ORG, ORG, ORG, OFF]),
        ("opt out", "", vec![(team, json!(false))], [OFF, OFF, ORG, OFF]),
        ("enable extra", "", vec![(org, json!(false)), (team, json!(true))], [ORG, ORG, OFF, OFF]),
        ("re-enable", "", vec![(team, json!(false)), (scout, json!(true))], [ORG, OFF, ORG, OFF]),
        ("override the login", OWN_LOGIN, vec![(scout, json!("shared"))], [ORG, TEAM, ORG, OFF]),
    ];
    let (origin, keyward, agents) = start("").await;
    for (name, rest, settings, expected) in patterns {
        let plain = format!("# {name}{TREE}{rest}");
        let written = settings.iter().fold(plain.clone(), |policy, (scope, setting)| {
            let heading = format!("[{}]\n", scope.replace(':', "s."));
            policy.replace(&heading, &format!("{heading}access = {{ forge = {setting} }}\n"))
        });
        keyward.set_policy(&written).await;
        assert_eq!(keys(&origin, &agents).await, expected, "{name}, by file");
        keyward.set_policy(&plain).await;
        for (scope, setting) in settings {
            bind(&keyward, scope, "forge", setting).await.ok();
        }
        assert_eq!(keys(&origin, &agents).await, expected, "{name}, through the API");
    }
    bind(&keyward, scout, "forge", json!(false)).await.ok();
    bind(&keyward, scout, "forge", json!(true)).await.ok();
    assert_eq!(keys(&origin, &agents[..1]).await, [ORG], "it keeps its login");
    keyward.admin("DELETE /bindings?scope=agent:scout&item=forge", Value::Null).await.ok();
    assert_eq!(keys(&origin, &agents[..1]).await, [TEAM]);
    let shadowed = get("/").header("authorization", bearer(&agents[2].env["ORG_KEY"]));
    agents[0].send(shadowed).await.refused(403, "not_granted");
}

#[tokio::test]
async fn a_tool_that_is_off_denies_all_that_its_rule_covers() {
    let (_origin, keyward, agents) = start("").await;
    let switches = [
        ("team:research", "forge.merge", false),
        ("agent:clerk", "forge.merge", true),
        ("team:sales", "forge.*", false),
        ("team:sales", "forge.read", true),
    ];
    for (scope, item, is_on) in switches {
        bind(&keyward, scope, item, json!(is_on)).await.ok();
    }
    assert_eq!(statuses(&agents, || post("/merge", "")).await, [403, 200, 403, 403]);
    assert_eq!(statuses(&agents, || post("/notes", "")).await, [200, 200, 403, 403]);
    assert_eq!(statuses(&agents, || get("/merge")).await, [200, 200, 200, 403]);
    bind(&keyward, "org:acme", "forge", json!(false)).await.ok();
    agents[1].send(post("/merge", "")).await.denied();
}

#[tokio::test]
async fn a_resource_is_hidden_read_or_written_as_its_list_says() {
    let (origin, keyward, agents) = start(BOOK).await;
    let agents = &agents[..3];
    for path in ["/book", "/BOOK/a", "/%62ook/a", "/book.git/info/refs?service=git-upload-pack"] {
        assert_eq!(statuses(agents, || get(path)).await, [200, 404, 200], "{path}");
        assert_eq!(statuses(agents, || post(path, "")).await, [200, 404, 403], "{path}");
    }
    assert_eq!(origin.seen().len(), 12);
    assert_lacks(&agents[1].get("/book").await.refused(404, "not_found"), "book");
    for (service, expected) in [("git-upload-pack", [200, 404, 200]), ("git-receive-pack", [200, 404, 403])] {
        let kind = format!("application/x-{service}-request");
        let call = || post(&format!("/book.git/{service}"), "0000").header("content-type", &kind);
        assert_eq!(statuses(agents, call).await, expected, "{service}");
    }
    assert_eq!(statuses(agents, || get("/search")).await, [200, 403, 200]);
    assert_eq!(statuses(agents, || post("/search", "")).await, [200, 403, 403]);
    assert_eq!(statuses(agents, || post("/bookish", "")).await, [200; 3]);

    for (id, scope, mode, writes) in
        [("a", "org:acme", "read", [403; 3]), ("b", "team:sales", "write", [404, 404, 200])]
    {
        let resource = json!({"connector": "forge", "scope": scope, "paths": [format!("/{id}/**")]});
        assert_eq!(
            keyward.admin(&format!("PUT /resources/{id}"), resource).await.ok().json()["access"],
            json!({scope: mode})
        );
        assert_eq!(statuses(agents, || post(&format!("/{id}"), "")).await, writes);
    }
}

#[tokio::test]
async fn egress_rules_and_suspensions_cover_their_scopes_only() {
    let rule = "[[egress.rules]]\nscopes = ['team:research', 'org:other']\nhosts = ['other.test']\naction = 'allow'";
    let (_origin, keyward, agents) = start(rule).await;
    let open = || get("https://other.test/");
    assert_eq!(statuses(&agents, open).await, [200, 200, 403, 200]);
    keyward.home.cli(&["suspend", "org:acme"]).await.ok();
    assert_eq!(agents[0].get_absolute("http://other.test/").await.status, 403);
    assert_contains(&agents[2].get_absolute("http://api.test/").await.text(), "suspended");
    agents[3].send(open()).await.ok();
    keyward.home.cli(&["resume", "org:acme"]).await.ok();
    assert_eq!(statuses(&agents, open).await, [200, 200, 403, 200]);
}

#[tokio::test]
async fn each_setting_shows_its_source_and_each_change_has_one_sentence() {
    let (_origin, keyward, _) = start(&format!("{OWN_LOGIN}{BOOK}")).await;
    let changes = [
        ("PUT /bindings", json!({"scope": "agent:scout", "item": "forge.merge", "enabled": false}), "forge.merge off"),
        ("PUT /secrets/TEAM_KEY/grants/org:acme", Value::Null, "TEAM_KEY to org:acme"),
        ("PUT /teams/new", json!({"org": "acme"}), "added teams.new"),
        ("PUT /bindings", json!({"scope": "team:new", "item": "forge", "enabled": true}), "forge on at team:new"),
        ("DELETE /bindings?scope=team:new&item=forge", Value::Null, "team:new inherit forge"),
    ];
    for (line, body, expected) in changes {
        let before = sentences(&keyward).await.len();
        for _ in 0..2 {
            keyward.admin(line, body.clone()).await.ok();
            let after = sentences(&keyward).await;
            assert_eq!(after.len(), before + 1, "{line}: {after:?}");
            assert_contains(&after[0], expected);
        }
    }
    let access = keyward.admin("GET /access/agent:scout", Value::Null).await.ok().json();
    let item = |list: &Value, id: &str| list.as_array().unwrap().iter().find(|item| item["id"] == id).unwrap().clone();
    let state = |item: &Value| json!([item["enabled"], item["sourceScope"], item["overlay"], item["connection"]]);
    let forge = item(&access["connectors"], "forge");
    assert_eq!(state(&forge), json!([true, "team:research", null, "own"]));
    assert_eq!(state(&item(&forge["tools"], "merge")), json!([false, "agent:scout", false, null]));
    assert_eq!(access["secretScopes"], json!({"TEAM_KEY": "org:acme"}));
    assert_eq!(access["resources"], json!([{"id": "book", "mode": "write", "sourceScope": "team:research"}]));

    let printed = keyward.home.cli(&["access", "agent:scout"]).await.ok();
    let words = Vec::from_iter(printed.split_whitespace()).join(" ");
    for row in ["forge on (login: own) from team:research", "forge.merge off set here", "book write from team:research"]
    {
        assert_contains(&words, row);
    }
    assert_contains(&keyward.home.cli(&["access", "team:nobody"]).await.failed(), "no such scope");
}

#[tokio::test]
async fn a_delete_takes_its_references_from_every_file_even_across_a_crash() {
    let (_origin, mut keyward, agents) = start(OWN_LOGIN).await;
    let more = "# On search\n[secrets.SEARCH]\ngrants = ['agent:scout', 'team:sales'] # who searches\n
[[egress.rules]]\nscopes = ['team:research']\nhosts = ['gone.test']\naction = 'allow'\n
# On reading\n[[egress.rules]]\nscopes = ['agent:clerk', 'org:other']\nhosts = ['other.test']\naction = 'allow'\n
[[tests]]\nagent = 'scout'\nrequest = 'GET https://gone.test/'\nexpect = 'allow'\n";
    let before = [format!("{TREE}{OWN_LOGIN}"), format!("{more}{}", BOOK.replace("= 'org:acme'", "= 'team:research'"))];
    let names = ["policies/main.toml", "policies/more.toml"];
    keyward.home.write(names[1], &before[1]);
    if keyward.home.database().is_some() {
        keyward.home.cli(&["policy", "push"]).await.ok();
    }
    keyward.admin("DELETE /teams/research", Value::Null).await.ok();

    let after = [keyward.document(names[0]).await, keyward.document(names[1]).await];
    for gone in ["research", "scout", "clerk", "TEAM_KEY", "gone.test"] {
        assert_lacks(&after.concat(), gone);
    }
    for kept in ["# On search", "# who searches", "# On reading", "team:sales", "org:other"] {
        assert_contains(&after[1], kept);
    }
    assert_eq!(keyward.admin("GET /resources/book", Value::Null).await.ok().json()["scope"], "org:acme");
    keyward.admin("GET /secrets/TEAM_KEY", Value::Null).await.ok();
    assert_eq!(agents[0].get_absolute("http://api.test/").await.status, 407);
    assert_eq!(statuses(&agents[2..], || get("https://other.test/")).await, [403, 200]);

    keyward.server.stop(Signal::KILL).await;
    if keyward.home.database().is_none() {
        // As if it had been killed between the two files.
        let journal = [0, 1].map(|at| json!({"name": names[at], "before": before[at], "after": after[at]}));
        keyward.home.write("state/edit.json", json!(journal).to_string());
        keyward.home.write(names[1], &before[1]);
    }
    keyward.restart().await;
    assert_eq!([keyward.document(names[0]).await, keyward.document(names[1]).await], after);
    assert!(!keyward.home.path("state/edit.json").exists());
}

#[tokio::test]
async fn bad_input_is_refused_with_its_place_and_changes_nothing() {
    let (_origin, keyward, _) = start(OWN_LOGIN).await;
    let state = async || {
        let files = [keyward.document("policies/main.toml").await, keyward.document("policies/managed.toml").await];
        (files, keyward.status().await, sentences(&keyward).await)
    };
    let before = state().await;
    let listing = |rows| json!({"connector": "forge", "scope": "org:acme", "paths": ["/a"], "access": rows});
    let binding = |scope, item, login| json!({"scope": scope, "item": item, "enabled": true, "connection": login});
    let calls = [
        ("PUT /bindings", binding("team:nobody", "forge", "own"), 404, "scope"),
        ("PUT /bindings", binding("team:sales", "forgery", "own"), 404, "item"),
        ("PUT /bindings", binding("team:sales", "forge", "own"), 422, "connection"),
        ("PUT /bindings", binding("org:other", "forge", "shared"), 422, "connection"),
        ("PUT /teams/sales", json!({"org": "acme", "access": {"forge": "own"}}), 422, "access"),
        ("PUT /agents/new", json!({"team": "nobody"}), 422, "team"),
        ("PUT /resources/new", listing(json!({"team:nobody": "read"})), 422, "access"),
        ("PUT /resources/new", listing(json!({"team:sales": "none"})), 422, "team:sales"),
    ];
    for (line, body, status, place) in calls {
        let reply = keyward.admin(line, body).await;
        assert_eq!(reply.status, status, "{line}: {reply:?}");
        assert_contains(reply.json()["message"].as_str().unwrap(), place);
    }
    let twice = listing(json!({"team:sales": "read", "twice": "write"})).to_string().replace("twice", "team:sales");
    let reply = raw(&keyward, "PUT /resources/new", &as_owner(&keyward), &twice).await;
    assert_eq!(reply.status, 422, "{reply:?}");
    assert_contains(&reply.text(), "team:sales");
    assert_eq!(state().await, before);

    let resource = "[resources.a]\nconnector = 'forge'\nscope = 'org:acme'\npaths = '/a'\naccess =";
    for fault in [
        "[secrets.A]\ngrants = ['team:nobody']",
        "[secrets.A]\ngrants = ['team:sales', 'team:sales']",
        "[agents.a]\nteam = 'sales'\naccess = { forge = 'own' }",
        "[egress]\nrules = [{ hosts = 'a.test', action = 'allow', scopes = ['org:nobody'] }]",
        &format!("{resource} {{ 'team:sales' = 'none' }}"),
        &format!("{resource} {{ 'team:sales' = 'read', 'team:sales' = 'write' }}"),
    ] {
        keyward.home.write("policies/more.toml", fault);
        assert_contains(&keyward.home.cli(&["check"]).await.failed(), &format!("more.toml:{}", fault.lines().count()));
        assert_eq!(keyward.status().await["policyVersion"], before.1["policyVersion"]);
    }
}
