//! Replacing the master key and the CA.

use super::records::Peers;
use super::*;

/// The values of every column named `sealed`, by table.
async fn sealed(home: &Home) -> Value {
    let script = r#"
tables = db.execute("SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE c.name = 'sealed'")
print(json.dumps({t: [v for v, in db.execute(f"SELECT sealed FROM {t}")] for t, in tables.fetchall()}))"#;
    with_store(home, script).await.parse().unwrap()
}

#[tokio::test]
async fn a_new_master_key_seals_every_value_again_with_or_without_a_server() {
    for is_serving in [false, true] {
        let peers = Peers::start().await;
        let (mut keyward, known) = peers.filled().await;
        let (old_key, before) = (keyward.home.read("state/master.key"), sealed(&keyward.home).await);
        if is_serving {
            keyward.restart().await;
        }
        assert_contains(&keyward.home.cli(&["key", "rotate"]).await.ok(), "retired.keys");
        if is_serving {
            assert_eq!(revealed(&keyward, "WEBHOOK_KEY").await, crate::webhook::KEY);
            keyward.set_secret("LATER", "later-value").await;
            keyward.server.stop(Signal::KILL).await;
        }

        let home = keyward.home;
        let files = home.read("state/keyward.db") + &home.read("state/keyward.db-wal");
        let after = sealed(&home).await;
        for (table, values) in before.as_object().unwrap() {
            let values = values.as_array().unwrap();
            assert!(!values.is_empty(), "this test needs a row in {table}");
            assert!(after[table].as_array().unwrap().len() >= values.len(), "{table} lost a row");
            assert!(values.iter().all(|value| !after[table].as_array().unwrap().contains(value)), "{table} was missed");
            assert!(values.iter().all(|value| !files.contains(text(value))), "{table} has left an old value on disk");
        }
        let new_key = home.read("state/master.key");
        assert!(new_key.lines().count() == 1 && new_key != old_key);
        assert_eq!(home.read("state/retired.keys"), old_key);
        home.write("state/master.key", &old_key);
        assert_contains(&home.cli(&["serve"]).await.failed(), "master key");
        home.write("state/master.key", &new_key);
        let keyward = peers.check(home, &known).await;
        assert!(!is_serving || revealed(&keyward, "LATER").await == "later-value");
    }
}

#[tokio::test]
async fn a_master_key_in_the_environment_is_replaced_through_a_list() {
    let peers = Peers::start().await;
    let (keyward, known) = peers.filled().await;
    let home = keyward.home;
    let (old, new) = (home.read("state/master.key").trim().to_owned(), base64(noise(32)));
    fs::remove_file(home.path("state/master.key")).unwrap();
    let under = async |keys: &str, line: &str| {
        run(binary(&home).env("KEYWARD_MASTER_KEY", keys).args(line.split(' ')), "").await
    };

    assert_contains(&under(&old, "key rotate").await.failed(), "NEW,OLD");
    under(&format!("{old},{new}"), "secret list").await.ok();
    under(&new, "secret list").await.failed();
    assert_contains(&under(&format!("{old},{new}"), "key rotate").await.ok(), "Nothing has changed");
    assert_contains(&under(&format!("{new},{old}"), "key rotate").await.ok(), "Everything is sealed");
    under(&old, "secret list").await.failed();
    assert!(!home.path("state/master.key").exists() && !home.path("state/retired.keys").exists());

    home.write("state/master.key", new);
    peers.check(home, &known).await;
}

#[tokio::test]
async fn an_older_backup_restores_under_the_retired_keys() {
    let old = Home::new("");
    old.cli_with_input(&["secret", "set", "SPARE"], "spare-value").await.ok();
    old.cli(&["backup", "saved"]).await.ok();
    for _ in 0..2 {
        old.cli(&["key", "rotate"]).await.ok();
    }

    let new = Home::new("");
    fs::create_dir(new.path("state")).unwrap();
    new.write("state/master.key", old.read("state/retired.keys"));
    new.cli(&["restore", old.workdir().join("saved").to_str().unwrap()]).await.ok();
    assert_eq!(revealed(&new.serve().await, "SPARE").await, "spare-value");
}

#[tokio::test]
async fn the_ca_is_replaced_in_two_steps_and_curl_works_throughout_with_both() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
    let accepts = async |keyward: &Keyward, pem: &str| {
        fs::write(keyward.home.workdir().join("trusted.pem"), pem).unwrap();
        let proxy = format!("http://keyward:{}@{}", keyward.agent.token.as_ref().unwrap(), keyward.server.proxy);
        let flags = ["-sSf", "--proxy", &proxy, "--cacert", "trusted.pem", "https://api.test/"];
        let output = run(in_home(&keyward.home, "curl").args(flags), "").await;
        assert!(matches!(output.code, Some(0 | 35 | 60)), "{output:?}");
        output.code == Some(0)
    };
    let old = keyward.home.read("certs/ca.pem");
    assert!(accepts(&keyward, &old).await);

    assert_contains(&keyward.home.cli(&["ca", "rotate"]).await.ok(), "again");
    let both = keyward.home.read("certs/ca.pem");
    let new = both.replace(&old, "");
    assert_eq!([&both, &new].map(|pem| pem.matches("BEGIN CERTIFICATE").count()), [2, 1]);
    assert_contains(&keyward.home.read("certs/bundle.pem"), new.trim());
    assert_eq!(keyward.admin("POST /leases", json!({"agent": "default"})).await.ok().json()["caPem"], both);
    keyward.crash().await;
    for (pem, expected) in [(&old, true), (&both, true), (&new, false)] {
        assert_eq!(accepts(&keyward, pem).await, expected);
    }

    keyward.home.cli(&["ca", "rotate"]).await.ok();
    for _ in ["at once", "after a restart"] {
        for (pem, expected) in [(&old, false), (&both, true), (&new, true)] {
            assert_eq!(accepts(&keyward, pem).await, expected);
        }
        assert_eq!(keyward.home.read("certs/ca.pem").trim(), new.trim());
        assert_eq!(keyward.admin_as(None, "GET /ca.pem", Value::Null).await.text().trim(), new.trim());
        assert!(!keyward.home.read("certs/bundle.pem").contains(old.trim()));
        keyward.crash().await;
    }
}
