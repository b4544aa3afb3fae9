//! `keyward backup` and `keyward restore`.

use std::cell::Cell;
use std::os::unix::fs::PermissionsExt;

use super::records::Peers;
use super::*;

async fn backup(home: &Home, name: &str) -> String {
    home.cli(&["backup", name]).await.ok();
    fs::read_to_string(home.workdir().join(name)).unwrap()
}

pub async fn restore(home: &Home, backup: impl AsRef<[u8]>) -> Output {
    fs::write(home.workdir().join("given"), backup).unwrap();
    home.cli(&["restore", "given"]).await
}

#[tokio::test]
async fn a_backup_made_while_writes_go_on_is_one_moment_of_the_store() {
    let peers = Peers::start().await;
    let (mut keyward, known) = peers.filled().await;
    keyward.restart().await;
    let (written, is_done) = (Cell::new(0), Cell::new(false));
    let writing = async {
        while !is_done.get() {
            let key = format!("STEP_{}", written.get());
            keyward.set_secret(&key, "step-value").await;
            keyward.admin("POST /leases", json!({"agent": "default", "labels": {"after": key}})).await.ok();
            written.set(written.get() + 1);
        }
    };
    let saving = async {
        eventually("writes", async || (written.get() >= 3).then_some(())).await;
        let saved = (written.get(), backup(&keyward.home, "saved").await);
        is_done.set(true);
        saved
    };
    let ((), (acknowledged, saved)) = tokio::join!(writing, saving);
    for file in ["state/master.key", "state/owner.token"] {
        assert_lacks(&saved, keyward.home.read(file).trim());
    }
    assert_eq!(fs::metadata(keyward.home.workdir().join("saved")).unwrap().permissions().mode() & 0o077, 0);

    let home = peers.empty_home();
    home.write("state/master.key", keyward.home.read("state/master.key"));
    keyward.server.stop(Signal::TERM).await;
    restore(&home, saved).await.ok();
    let restored = peers.check(home, &known).await;
    let steps = async |target| read(&restored, target).await.to_string().matches("STEP_").count();
    let (secrets, leases) = (steps("/secrets").await, steps("/leases").await);
    assert!(leases >= acknowledged && [leases, leases + 1].contains(&secrets), "{secrets} secrets, {leases} leases");
}

#[tokio::test]
async fn a_refused_restore_says_why_leaves_nothing_and_can_be_tried_again() {
    let peers = Peers::start().await;
    let (keyward, known) = peers.filled().await;
    let (saved, key) = (backup(&keyward.home, "saved").await, keyward.home.read("state/master.key"));
    let lines: Vec<_> = saved.split_inclusive('\n').collect();
    let mut heading: Value = lines[0].parse().unwrap();
    heading["keyward_backup"]["format"] = 9999.into();

    let home = peers.empty_home();
    let settings = home.read("keyward.toml");
    assert_contains(&restore(&home, &saved).await.failed(), "master key");
    home.write("state/master.key", base64(noise(32)));
    assert_contains(&restore(&home, &saved).await.failed(), "master key");
    home.write("state/master.key", &key);
    for (given, reason) in [
        (Vec::new(), "no backup"),
        (noise(4096), "no backup"),
        (fs::read(keyward.home.path("state/keyward.db")).unwrap(), "no backup"),
        (format!("{heading}\n{}", lines[1..].concat()).into(), "newer"),
        (saved.as_bytes()[..saved.len() / 2].into(), "cut short"),
        (lines[..lines.len() - 1].concat().into(), "cut short"),
        ([&lines[..3], &lines[4..]].concat().concat().into(), "damaged"),
        (saved.replace("[\"tokens\"", "[\"unknown\"").into(), "damaged"),
    ] {
        assert_contains(&restore(&home, given).await.failed(), reason);
        assert!(!home.path("policies/main.toml").exists(), "{reason}");
    }
    home.write("policies/main.toml", "# mine");
    assert_contains(&restore(&home, &saved).await.failed(), "never overwrites");
    assert_eq!(home.read("policies/main.toml"), "# mine");
    fs::remove_file(home.path("policies/main.toml")).unwrap();

    restore(&home, &saved).await.ok();
    assert_eq!(home.read("keyward.toml"), settings);
    peers.check(home, &known).await;
}

#[tokio::test]
async fn neither_command_overwrites_anything() {
    let mut keyward = Home::new(&allow_all()).serve().await;
    let saved = backup(&keyward.home, "saved").await;
    keyward.set_secret("LATER", "later-value").await;

    assert_contains(&keyward.home.cli(&["backup", "saved"]).await.failed(), "exists");
    assert_eq!(fs::read_to_string(keyward.home.workdir().join("saved")).unwrap(), saved);
    assert_contains(&restore(&keyward.home, &saved).await.failed(), "a server");
    keyward.server.stop(Signal::TERM).await;
    assert_contains(&restore(&keyward.home, &saved).await.failed(), "in use");
    keyward.restart().await;
    assert_eq!(revealed(&keyward, "LATER").await, "later-value");
}

#[tokio::test]
async fn the_manuals_commands_make_a_new_home_with_the_settings_and_the_policy() {
    let home = Home::new(&allow_all());
    home.cli_with_input(&["secret", "set", "SPARE"], "spare-value").await.ok();
    let script = r#""$KEYWARD" backup keyward.backup
        install -D -m 600 "$KEYWARD_HOME/state/master.key" new/state/master.key
        "$KEYWARD" --home new restore keyward.backup
        cp "$KEYWARD_HOME/origins.pem" new/
        "$KEYWARD" --home new secret reveal SPARE"#;

    assert_contains(&run(in_home(&home, "sh").args(["-ec", script]), "").await.ok(), "spare-value");
    for file in ["keyward.toml", "policies/main.toml"] {
        assert_eq!(fs::read_to_string(home.workdir().join("new").join(file)).unwrap(), home.read(file));
    }
}

#[tokio::test]
async fn a_backup_with_a_damaged_secret_is_not_restored() {
    let peers = Peers::start().await;
    let (keyward, _) = peers.filled().await;
    let saved = backup(&keyward.home, "saved").await;
    let row = saved.lines().find(|line| line.starts_with(r#"{"row":["secrets""#)).unwrap();
    let home = peers.empty_home();
    home.write("state/master.key", keyward.home.read("state/master.key"));

    let damaged = saved.replace(row, &row.replace(r#""sealed":"1:"#, r#""sealed":"1:AAAA"#));
    assert_contains(&restore(&home, damaged).await.failed(), "is damaged");
    restore(&home, saved).await.ok();
}
