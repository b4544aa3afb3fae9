//! Starting, reloading and crashing lose nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_first_start_creates_a_private_state_folder_and_a_guarded_admin_api() {
    let keyward = Home::new("").serve().await;

    assert_eq!(fs::metadata(keyward.home.path("state")).unwrap().permissions().mode() & 0o777, 0o700);
    keyward.admin_as(None, "GET /healthz", Value::Null).await.ok();
    for line in ["GET /status", "GET /secrets", "GET /approvals", "POST /leases", "DELETE /secrets/API_KEY"] {
        for token in [None, Some("wrong")] {
            assert_eq!(keyward.admin_as(token, line, Value::Null).await.status, 401, "{line}");
        }
    }
}

sqlite_only! {
    #[tokio::test]
    async fn the_home_flag_creates_a_home_from_nothing() {
        let home = Home::new("");

        home.cli_with_input(&["--home", "fresh", "secret", "set", "SPARE"], OTHER_SECRET).await.ok();
        assert_contains(&home.cli(&["--home", "fresh", "secret", "list"]).await.ok(), "SPARE");
        assert!(home.workdir().join("fresh/state/master.key").exists());
    }
}

#[tokio::test]
async fn secrets_and_leases_made_without_a_server_work_once_it_starts() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
    keyward.server.stop(Signal::TERM).await;

    keyward.home.cli_with_input(&["secret", "set", "API_KEY"], OTHER_SECRET).await.ok();
    keyward.agent = keyward.env(&[]).await;
    keyward.restart().await;
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
}

sqlite_only! {
    #[tokio::test]
    async fn a_policy_applies_when_it_is_saved_renamed_into_place_or_removed() {
        let origin = Origin::start().await;
        let keyward = Keyward::start(origin.addr, &api("")).await;
        let home = &keyward.home;
        keyward.agent.get("/").await.denied();

        promptly(keyward.set_policy(&allow_all())).await;
        keyward.agent.get("/").await.ok();

        let version = keyward.status().await["policyVersion"].clone();
        home.write("draft", "[[egress.rules]]\nhosts = ['api.test']\naction = 'deny'");
        fs::rename(home.path("draft"), home.path("policies/extra.toml")).unwrap();
        keyward.policy_change(&version).await;
        keyward.agent.get("/").await.denied();

        let version = keyward.status().await["policyVersion"].clone();
        fs::remove_file(home.path("policies/extra.toml")).unwrap();
        keyward.policy_change(&version).await;
        keyward.agent.get("/").await.ok();
    }
}

sqlite_only! {
    #[tokio::test]
    async fn a_broken_policy_leaves_the_last_good_one_in_force() {
        let origin = Origin::start().await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;
        let version = keyward.status().await["policyVersion"].clone();

        keyward.home.write("policies/main.toml", api("defualt = 'deny'"));
        let error =
            eventually("the error", async || keyward.status().await["policyError"].as_str().map(String::from)).await;
        assert_contains(&error, "main.toml:4");
        assert_eq!(keyward.status().await["policyVersion"], version);
        keyward.agent.get("/").await.ok();
        assert_contains(&keyward.home.log(), "defualt");

        keyward.set_policy(&api("default = 'deny'")).await;
        assert_eq!(keyward.status().await["policyError"], Value::Null);
        keyward.agent.get("/").await.denied();
    }
}

sqlite_only! {
    #[tokio::test]
    async fn a_broken_policy_stops_check_and_start_up_with_its_place_and_the_nearest_key() {
        let home = Home::new(&api("defualt = 'deny'"));

        for subcommand in ["check", "serve"] {
            let error = home.cli(&[subcommand]).await.failed();
            for part in ["main.toml:4", "defualt", "default"] {
                assert_contains(&error, part);
            }
        }
    }
}

#[tokio::test]
async fn an_unknown_setting_stops_start_up() {
    let home = Home::new("").settings("approvals.hodl = '5s'");

    let error = home.cli(&["serve"]).await.failed();
    for part in ["keyward.toml:", "hodl", "hold"] {
        assert_contains(&error, part);
    }
}

sqlite_only! {
    #[tokio::test]
    async fn an_id_defined_twice_names_both_files() {
        let home = Home::new(&allow_all());
        home.cli(&["check"]).await.ok();

        home.write("policies/twin.toml", allow_all());
        let error = home.cli(&["check"]).await.failed();
        assert_contains(&error, "main.toml");
        assert_contains(&error, "twin.toml");
    }
}

sqlite_only! {
    #[tokio::test]
    async fn a_policy_loads_as_any_editor_saves_it() {
        let policy = api("rules = [{ methods = 'get', action = 'allow' }]").replace("['api.test']", "'API.Test.'");
        let origin = Origin::start().await;
        let keyward = Keyward::start(origin.addr, &format!("\u{feff}{}", policy.replace('\n', "\r\n"))).await;

        keyward.agent.get("/").await.ok();
    }
}

#[tokio::test]
async fn sigkill_loses_no_secret_lease_revocation_or_ca() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
    let mut revoked = keyward.lease(json!({"agent": "default"})).await;
    keyward.revoke(&revoked).await;
    keyward.set_secret("API_KEY", OTHER_SECRET).await;

    keyward.server.stop(Signal::KILL).await;
    // The dead server's address is still on file, and must not mislead the command line.
    assert_contains(&keyward.home.cli(&["secret", "list"]).await.ok(), "API_KEY");
    keyward.restart().await;

    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
    revoked.proxy = keyward.server.proxy;
    revoked.get_absolute("https://api.test/").await.refused(407, "proxy_auth_required");
}

sqlite_only! {
    #[tokio::test]
    async fn a_damaged_or_missing_master_key_stops_start_up_and_nothing_is_regenerated() {
        let origin = Origin::start().await;
        let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
        keyward.server.stop(Signal::TERM).await;
        let path = keyward.home.path("state/master.key");
        let key = fs::read(&path).unwrap();
        let mut altered = key.clone();
        altered[0] = if key[0] == b'A' { b'B' } else { b'A' };

        for damaged in [Some(altered), Some(key[..10].to_vec()), Some(Vec::new()), None] {
            match &damaged {
                Some(bytes) => fs::write(&path, bytes).unwrap(),
                None => fs::remove_file(&path).unwrap(),
            }
            assert_contains(&keyward.home.cli(&["serve"]).await.failed(), "master");
            assert_eq!(fs::read(&path).ok(), damaged);
        }
        fs::write(&path, key).unwrap();
        keyward.restart().await;
        keyward.agent.get("/").await.ok();
        assert_eq!(origin.last().authorization(), bearer(SECRET));
    }
}
