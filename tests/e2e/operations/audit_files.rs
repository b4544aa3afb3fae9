//! The audit log across several files.

use std::time::{Duration, SystemTime};

use super::*;
use crate::bundles::raw;

const DAY: Duration = Duration::from_secs(86_400);

/// The oldest first.
fn rotated(home: &Home) -> Vec<PathBuf> {
    let number = |path: &PathBuf| path.file_stem()?.to_str()?.strip_prefix("audit-")?.parse::<u64>().ok();
    let paths = fs::read_dir(home.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| number(path).is_some()).collect();
    paths.sort_by_key(number);
    paths
}

fn age(path: &PathBuf, days: u32) {
    File::open(path).unwrap().set_modified(SystemTime::now() - DAY * days).unwrap();
}

fn paths_in(lines: &str) -> Vec<String> {
    lines.lines().map(|line| text(&line.parse::<Value>().unwrap()["path"]).to_owned()).collect()
}

async fn logged(home: &Home) -> Vec<String> {
    paths_in(&home.cli(&["log", "--json", "-n", "1000"]).await.ok())
}

/// Makes a refused request for each path, and waits until the last is in the log.
async fn ask_for(keyward: &Keyward, paths: &[String]) {
    let mut connection = keyward.agent.connect(Version::HTTP_11).await;
    for path in paths {
        connection.send(get(path)).await.denied();
    }
    let newest = async || read(keyward, "/audit?limit=1").await["records"][0]["path"].clone();
    eventually("the record", async || (newest().await == *paths.last().unwrap()).then_some(())).await;
}

/// The oldest first.
async fn paged(keyward: &Keyward, query: &str) -> Vec<String> {
    let (mut paths, mut before) = (Vec::new(), String::new());
    for _ in 0..200 {
        let page = read(keyward, &format!("/audit?{query}{before}")).await;
        paths.extend(page["records"].as_array().unwrap().iter().map(|record| text(&record["path"]).to_owned()));
        let Some(next) = page["next"].as_u64() else { return paths.into_iter().rev().collect() };
        before = format!("&before={next}");
    }
    panic!("the pages of {query} do not end");
}

#[tokio::test]
async fn no_reader_loses_or_repeats_a_record_across_files() {
    let mut keyward = Home::new(&api("")).settings("audit.rotate = '2KiB'").serve().await;
    // Letters, since `learn` takes numbers for a wildcard.
    let paths: Vec<_> = ('a'..='x').map(|letter| format!("/{letter}-page/{letter}")).collect();
    let mut middle = Value::Null;
    for (round, some) in paths.chunks(3).enumerate() {
        if round == 4 {
            middle = read(&keyward, "/audit?limit=1").await["end"].clone();
            keyward.crash().await;
        }
        ask_for(&keyward, some).await;
    }

    let files = rotated(&keyward.home);
    assert!(files.len() >= 3, "{files:?}");
    let on_disk: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    assert_eq!(paths_in(&(on_disk + &keyward.home.read("state/audit.jsonl"))), paths);
    assert_eq!(logged(&keyward.home).await, paths);
    for limit in [1, 5, 1000] {
        assert_eq!(paged(&keyward, &format!("limit={limit}")).await, paths, "by {limit}");
    }
    assert_eq!(paged(&keyward, &format!("limit=5&after={middle}")).await, paths[12..]);
    let learned = keyward.home.cli(&["learn"]).await.ok();
    paths.iter().for_each(|path| assert_contains(&learned, path));

    let proof = json!({"token": keyward.home.read("state/owner.token").trim()}).to_string();
    let session = raw(&keyward, "POST /console/session", "X-Keyward-Console: none\r\n", &proof).await.ok();
    let cookie = session.header("set-cookie").unwrap().split(';').next().unwrap();
    let headers = format!("Cookie: {cookie}\r\nX-Keyward-Console: {}\r\n", text(&session.json()["key"]));
    let view = async |rest: &str| raw(&keyward, &format!("GET /console/view/activity{rest}"), &headers, "").await;
    let list = view("").await.ok().text();
    let offsets = list.split("activity/").skip(1).map(|rest| rest.split('"').next().unwrap());
    let offsets: Vec<_> = offsets.collect();
    assert_eq!(offsets.len(), paths.len(), "{list}");
    for (offset, path) in offsets.iter().rev().zip(&paths) {
        assert_contains(&view(&format!("/{offset}")).await.ok().text(), path);
    }

    keyward.server.stop(Signal::TERM).await;
    assert_eq!(logged(&keyward.home).await, paths);
}

#[tokio::test]
async fn each_day_has_a_file_and_those_older_than_keep_are_forgotten() {
    let mut keyward = Home::new(&api("")).settings("audit.keep = '10d'").serve().await;
    let paths = ["/first", "/second", "/third", "/today"].map(String::from);
    for (day, path) in paths.chunks(1).enumerate() {
        age(&keyward.home.path("state/audit.jsonl"), 1);
        ask_for(&keyward, path).await;
        assert_eq!(rotated(&keyward.home).len(), day);
    }
    let (files, end) = (rotated(&keyward.home), read(&keyward, "/audit").await["end"].clone());

    for (ages, kept) in [([11, 9, 1], &paths[1..]), ([13, 12, 11], &paths[3..])] {
        files.iter().zip(ages).filter(|(file, _)| file.exists()).for_each(|(file, days)| age(file, days));
        keyward.crash().await;
        eventually("old records to go", async || (paged(&keyward, "limit=1").await == kept).then_some(())).await;
        assert_eq!(logged(&keyward.home).await, kept);
        assert!(!files[0].exists());
    }
    ask_for(&keyward, &["/later".into()]).await;
    assert_eq!(paged(&keyward, &format!("after={end}")).await, ["/later"]);
}
