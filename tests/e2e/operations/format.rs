//! The stored data of `tests/fixtures/format-1`, which every release must open.

use super::backups::restore;
use super::records::Peers;
use super::*;

fn stored(file: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/format-1/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn known() -> Value {
    serde_json::from_slice(&stored("known.json")).unwrap()
}

fn copy(peers: &Peers) -> Home {
    let home = peers.empty_home();
    for (folder, file) in [("state", "keyward.db"), ("state", "master.key"), ("policies", "main.toml")] {
        home.write(&format!("{folder}/{file}"), stored(file));
    }
    home
}

/// These records serve only the console's chart.
async fn assert_tallies_kept(home: &Home) {
    assert_eq!(with_store(home, "print(*db.execute('SELECT MAX(minute) > 6e7 FROM tallies').fetchone())").await, "1");
}

#[tokio::test]
async fn the_first_formats_store_opens_with_every_kind_of_record() {
    let peers = Peers::start().await;
    assert_tallies_kept(&peers.check(copy(&peers), &known()).await.home).await;
}

#[tokio::test]
async fn the_first_formats_backup_restores_with_every_kind_of_record() {
    let peers = Peers::start().await;
    let home = peers.empty_home();
    home.write("state/master.key", stored("master.key"));

    restore(&home, stored("keyward.backup")).await.ok();
    assert_tallies_kept(&peers.check(home, &known()).await.home).await;
}

#[tokio::test]
async fn a_store_from_a_newer_release_is_refused_and_left_as_it_is() {
    let home = copy(&Peers::start().await);
    let migrate = "db.execute(\"INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) \
        VALUES (9999, 'later', 1, x'00', 0)\")";
    with_store(&home, migrate).await;
    let contents = async || (with_store(&home, "print(*db.iterdump())").await, home.read("state/master.key"));
    let before = contents().await;

    for line in [&["serve"][..], &["secret", "list"], &["key", "rotate"], &["backup", "saved"]] {
        assert_contains(&home.cli(line).await.failed(), "newer");
    }
    assert!(contents().await == before);
}
