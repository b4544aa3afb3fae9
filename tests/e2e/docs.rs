//! The manual's examples work.

use std::fs;
use std::path::Path;

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

fn files(folder: &str, extension: &str) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

#[tokio::test]
async fn the_readmes_first_screen_works_when_pasted() {
    let origin = Origin::start().await;
    let keyward = Home::new("").resolving("api.billing.example:443", origin.addr).serve().await;
    let (workdir, binary) = (keyward.home.workdir(), Path::new(env!("CARGO_BIN_EXE_keyward")));
    std::os::unix::fs::symlink(keyward.home.path(""), workdir.join(".keyward")).unwrap();

    let pasted = &blocks(&Path::new(ROOT).join("README.md"), "sh")[2];
    let script = format!("PATH='{}':$PATH\n{pasted}", binary.parent().unwrap().display());
    let printed = run(command("sh", &workdir).args(["-ec", &script]), SECRET).await.ok();
    assert_contains(&printed, "keyward_billing_placeholder");
    assert_lacks(&printed, SECRET);
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn every_toml_example_loads() {
    let examples: Vec<_> = files("docs", "md").iter().flat_map(|page| blocks(page, "toml")).collect();
    assert!(examples.len() >= 8);
    for example in examples {
        let home = Home::new("");
        home.write("admin.pem", &PKI.cert);
        home.write("admin.key", &PKI.key);
        home.write(if example.starts_with("# keyward.toml") { "keyward.toml" } else { "policies/main.toml" }, &example);
        home.cli(&["check"]).await.ok();
    }
}

/// What a validator finds wrong with these texts, under the schema that `args` print.
async fn schema_faults(args: &[&str], texts: &[String]) -> String {
    let home = Home::new("");
    fs::write(home.workdir().join("schema.json"), home.cli(args).await.ok()).unwrap();
    let mut validate = command(python(), &home.workdir());
    validate.args([&fixture("validate_toml.py"), "schema.json"]);
    for (number, text) in texts.iter().enumerate() {
        fs::write(home.workdir().join(format!("{number}.toml")), text).unwrap();
        validate.arg(format!("{number}.toml"));
    }
    run(&mut validate, "").await.ok()
}

#[tokio::test]
async fn the_schemas_accept_every_example_and_built_in_connector() {
    let examples = files("docs", "md").into_iter().flat_map(|page| blocks(&page, "toml"));
    let (settings, mut policies): (Vec<_>, Vec<_>) = examples.partition(|text| text.starts_with("# keyward.toml"));
    let shipped = [files("policies", "toml"), files("policies/connectors", "toml")].concat();
    policies.extend(shipped.iter().map(|path| fs::read_to_string(path).unwrap()));
    assert_eq!(schema_faults(&["schema"], &policies).await, "");
    assert_eq!(schema_faults(&["schema", "--settings"], &settings).await, "");
}

#[tokio::test]
async fn the_schemas_reject_unknown_keys_and_values() {
    let wrong = [
        "[conections.api]".to_owned(),
        api("host = 'api.test'"),
        api("default = 'permit'"),
        api("rules = [{ path = '/', action = 'allow' }]"),
        api("rules = [{ paths = '/' }]"),
        api("rules = [{ git = { op = 'pull' }, action = 'allow' }]"),
        api("rules = [{ mcp = { tool = 'search' }, action = 'allow' }]"),
    ];
    let faults = schema_faults(&["schema"], &wrong).await;
    (0..wrong.len()).for_each(|number| assert_contains(&faults, &format!("{number}.toml: ")));
    assert_contains(&schema_faults(&["schema", "--settings"], &["proxy.listn = ''".into()]).await, "listn");
}

#[tokio::test]
async fn the_example_policies_load_together() {
    let home = Home::new("");
    for path in files("policies", "toml") {
        fs::copy(&path, home.path("policies").join(path.file_name().unwrap())).unwrap();
    }
    assert_contains(&home.cli(&["check"]).await.ok(), "Connections: 2.");
}

#[tokio::test]
async fn every_built_in_connector_passes_its_own_tests_and_is_in_the_manual() {
    let (home, connectors) = (Home::new(""), files("policies/connectors", "toml"));
    let manual = fs::read_to_string(Path::new(ROOT).join("docs/connectors.md")).unwrap();
    let mut tests = 0;
    for path in &connectors {
        let name = path.file_stem().unwrap().to_str().unwrap();
        assert_contains(&manual, &format!("`{name}`"));
        let file: toml::Table = fs::read_to_string(path).unwrap().parse().unwrap();
        let connector = &file["connectors"][name];
        let list = |key| connector.get(key).and_then(toml::Value::as_array).into_iter().flatten();
        for rule in list("protected").chain(list("rules")) {
            assert!(rule.get("why").is_some(), "{name}: {rule}");
            assert!(list("tests").any(|test| test.get("rule") == Some(&rule["name"])), "{name}: no test of {rule}");
        }
        tests += list("tests").count();
        fs::copy(path, home.path("policies").join(path.file_name().unwrap())).unwrap();
    }
    assert_contains(&home.cli(&["check"]).await.ok(), &format!("Tests passed: {tests}."));
    let readme = fs::read_to_string(Path::new(ROOT).join("README.md")).unwrap();
    assert_contains(&readme, &format!("the {} services", connectors.len()));
}

#[test]
fn every_test_that_the_security_page_names_exists() {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/security.md")).unwrap();
    let named: Vec<_> = page.split('`').skip(1).step_by(2).filter_map(|code| code.rsplit_once("::")).collect();
    assert!(!named.is_empty());
    for (module, function) in named {
        let is_in = |suite| {
            let file = format!("{ROOT}/tests/{suite}/{}.rs", module.replace("::", "/"));
            let source = fs::read_to_string(file).unwrap_or_default();
            source.split_once(&format!("fn {function}(")).is_some_and(|(before, _)| {
                before.lines().rev().take(3).any(|line| line.contains("#[test") || line.contains("#[tokio::test"))
            })
        };
        assert!(is_in("e2e") || is_in("properties"), "there is no test {module}::{function}");
    }
}

/// The `NAME.toml: |` blocks of a manifest, by name.
fn embedded_toml(manifest: &str) -> Vec<(String, String)> {
    let (mut lines, mut found) = (manifest.lines().peekable(), Vec::new());
    let indent = |line: &str| line.len() - line.trim_start().len();
    while let Some(key) = lines.next() {
        if let Some(name) = key.trim().strip_suffix(": |").filter(|name| name.ends_with(".toml")) {
            let block = std::iter::from_fn(|| lines.next_if(|line| line.is_empty() || indent(line) > indent(key)));
            found.push((name.to_owned(), block.collect::<Vec<_>>().join("\n")));
        }
    }
    found
}

#[tokio::test]
async fn the_deployments_settings_and_policies_load() {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let compose = [files("deploy/compose", "toml"), files("deploy/compose/policies", "toml")].concat();
    let compose = compose.iter().map(|path| (path.file_name().unwrap().to_str().unwrap().to_owned(), read(path)));
    let kubernetes = files("deploy/kubernetes", "yaml").into_iter().flat_map(|path| embedded_toml(&read(&path)));
    for deployment in [compose.collect::<Vec<_>>(), kubernetes.collect()] {
        let home = Home::new("");
        for (name, text) in deployment {
            home.write(&if name == "keyward.toml" { name } else { format!("policies/{name}") }, text);
        }
        assert_contains(&home.read("keyward.toml"), "http://keyward:8380");
        assert_contains(&home.cli(&["check"]).await.ok(), "Connections: 2.");
    }
}
