//! Signing for AWS: real clients that hold placeholders, and a real S3 server or botocore to check what arrives.

use std::collections::BTreeMap;
use std::fs;

use tempfile::TempDir;

use crate::support::*;

const ENDPOINTS: [&str; 2] = ["http://s3.test", "https://s3.test"];
const QUIET: &str = "export AWS_EC2_METADATA_DISABLED=true AWS_REGION=eu-west-1 AWS_MAX_ATTEMPTS=1";

fn connection(hosts: &[&str], scope: &str, rest: &str) -> String {
    format!(
        "[connections.aws]\nhosts = {hosts:?}\nsecret = 'AWS_KEYS'\nauth.sigv4 = {{ {scope} }}\ndefault = 'allow'\n{rest}"
    )
}

/// Stores the keys, and returns a sandbox that has their placeholders.
async fn with_keys(keyward: &Keyward, session_token: Option<&str>) -> Sandbox {
    let mut variables = json!({"AWS_ACCESS_KEY_ID": Seaweed::KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET});
    if let Some(token) = session_token {
        variables["AWS_SESSION_TOKEN"] = token.into();
    }
    keyward.admin("POST /secrets", json!({"key": "AWS_KEYS", "variables": variables})).await.ok();
    keyward.equipped().await
}

async fn storage(seaweed: &Seaweed, scope: &str, rest: &str) -> (Keyward, Sandbox) {
    let keyward = seaweed.home(&connection(&ENDPOINTS, scope, rest)).serve().await;
    let sandbox = with_keys(&keyward, None).await;
    (keyward, sandbox)
}

async fn boto3(sandbox: &Sandbox, endpoint: &str, task: &str) -> Output {
    sandbox.sh(&format!("{QUIET}; python {} {endpoint} {task}", fixture("aws_client.py"))).await
}

/// The key's id, the region and the service of a signature that botocore finds to be made with [`SECRET`].
async fn verified(seen: &Seen) -> String {
    let headers: BTreeMap<_, _> = seen.headers.keys().map(|name| (name.as_str(), seen.header(name.as_str()))).collect();
    let body = str::from_utf8(&seen.body).unwrap();
    let given = json!({"method": seen.method, "target": seen.target, "headers": headers, "body": body});
    assert_lacks(&given.to_string(), "placeholder");
    assert_lacks(&given.to_string(), SECRET);

    let mut given = given;
    given["secretKey"] = SECRET.into();
    let mut verify = command(python(), &std::env::temp_dir());
    run(verify.arg(fixture("verify_sigv4.py")), &given.to_string()).await.ok()
}

fn signed_for(scope: &str) -> String {
    format!("{} {scope}", Seaweed::KEY_ID)
}

/// A request with a signature of the right shape. Keyward does not check the client's.
fn signed(call: Call, sandbox: &Sandbox, algorithm: &str, scope: &str) -> Call {
    let credential = format!("{}/20260101/{scope}/aws4_request", sandbox.env["AWS_ACCESS_KEY_ID"]);
    let signature = format!("Credential={credential}, SignedHeaders=host;x-amz-date, Signature={}", "0".repeat(64));
    call.header("x-amz-date", "20260101T000000Z").header("authorization", format!("{algorithm} {signature}"))
}

#[track_caller]
fn assert_refused(reply: &Reply, reason: &str) {
    assert!(reply.status / 100 == 4 && reply.header("x-keyward-error").is_some(), "{reply:?}");
    assert_contains(&reply.text().to_lowercase(), reason);
}

#[tokio::test]
async fn the_s3_server_accepts_the_sandboxs_keys_only_through_keyward() {
    let seaweed = Seaweed::shared().await;
    let (keyward, sandbox) = storage(&seaweed, "", "").await;
    let [key_id, secret_key] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| &*sandbox.env[name]);
    for (key_id, complaint) in [(key_id, "InvalidAccessKeyId"), (Seaweed::KEY_ID, "SignatureDoesNotMatch")] {
        assert_contains(&seaweed.directly(key_id, secret_key, &["get", "welcome"]).await.failed(), complaint);
    }
    assert_eq!(boto3(&sandbox, "https://s3.test", "get welcome").await.ok(), "hello");
    let record = keyward.record("/files/welcome").await;
    assert_eq!(json!([record["subject"], record["decision"], record["status"]]), json!(["aws", "allow", 200]));
}

#[tokio::test]
async fn boto3_uploads_in_parts_and_under_awkward_keys_with_and_without_tls() {
    let seaweed = Seaweed::shared().await;
    // Uploads stream, so the limit on bodies that are held does not bind them.
    let home = seaweed.home(&connection(&ENDPOINTS, "", "")).settings("limits.parked_body = '1MiB'");
    let keyward = home.serve().await;
    let sandbox = with_keys(&keyward, None).await;
    for (endpoint, form) in ENDPOINTS.into_iter().zip(["hashed", "STREAMING-UNSIGNED-PAYLOAD-TRAILER"]) {
        assert_eq!(boto3(&sandbox, endpoint, &format!("uploads sizes-{form}")).await.ok(), form);
        boto3(&sandbox, endpoint, &format!("awkward_keys keys-{form}")).await.ok();
    }
}

#[tokio::test]
async fn the_aws_cli_copies_lists_and_removes() {
    let seaweed = Seaweed::shared().await;
    let (keyward, sandbox) = storage(&seaweed, "", "").await;
    fs::write(keyward.home.workdir().join("large"), noise(9 << 20)).unwrap();
    let script = "export AWS_ENDPOINT_URL=https://s3.test; object='s3://files/cli/a b+ü'
        aws s3 cp --only-show-errors large \"$object\"
        aws s3 ls s3://files/cli/
        aws s3 mv --only-show-errors \"$object\" copy
        cmp large copy";
    assert_contains(&sandbox.sh(&format!("{QUIET} LC_ALL=C.UTF-8; {script}")).await.ok(), "9437184 a b+ü");
    assert_contains(&boto3(&sandbox, "https://s3.test", "get 'cli/a b+ü'").await.failed(), "NoSuchKey");
}

#[tokio::test]
async fn with_a_region_and_a_service_the_client_need_not_sign() {
    let seaweed = Seaweed::shared().await;
    let (_keyward, sandbox) = storage(&seaweed, "region = 'eu-west-1', service = 's3'", "").await;
    for (version, name) in VERSIONS.into_iter().zip(["one(1)", "two%20+%c3%bc"]) {
        let url = format!("https://s3.test/files/unsigned/{name}");
        sandbox.send(request("PUT", &url).header("content-length", "4").body(full("text")).over(version)).await.ok();
        assert_eq!(sandbox.send(get(&url).over(version)).await.ok().text(), "text");
    }
    let listing = sandbox.get("https://s3.test/files?prefix=unsigned/&list-type=2").await.ok().text();
    assert_contains(&listing, "<Key>unsigned/two +ü</Key>");
}

#[tokio::test]
async fn run_connects_aws_with_the_keys_in_the_environment() {
    let seaweed = Seaweed::shared().await;
    let home = seaweed.home("");
    let user = User::of(&home).with("AWS_ACCESS_KEY_ID", Seaweed::KEY_ID).with("AWS_SECRET_ACCESS_KEY", SECRET);
    let script = format!(
        "export AWS_EC2_METADATA_DISABLED=true; env | grep ^AWS_; {} s3 cp s3://files/welcome -",
        program("aws")
    );
    let printed = user.run("--connect aws --var aws.region=eu-west-1", &script).await.ok();
    assert!(printed.ends_with("\nhello"), "{printed}");
    assert_lacks(&printed, Seaweed::KEY_ID);
}

#[tokio::test]
async fn a_route_for_the_clients_own_auth_lets_a_presigned_url_pass() {
    let seaweed = Seaweed::shared().await;
    let (_keyward, sandbox) = storage(&seaweed, "", "routes = [{ paths = '/files/welcome', auth = 'client' }]").await;
    // Signing sends nothing.
    let mut owner = sandbox.clone();
    owner.env.insert("AWS_ACCESS_KEY_ID".into(), Seaweed::KEY_ID.into());
    owner.env.insert("AWS_SECRET_ACCESS_KEY".into(), SECRET.into());
    let url = boto3(&owner, "https://s3.test", "presign s3v4").await.ok();
    assert_eq!(sandbox.get(&url).await.ok().text(), "hello");
    assert_eq!(sandbox.get("https://s3.test/files/welcome").await.status, 403);
}

#[tokio::test]
async fn what_cannot_be_signed_again_is_refused_with_the_reason() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &connection(&["api.test"], "", "")).await;
    let sandbox = with_keys(&keyward, None).await;

    for form in ["STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"] {
        let upload = post("/files/a", "0;chunk-signature=0\r\n\r\n").header("x-amz-content-sha256", form);
        assert_refused(&sandbox.send(signed(upload, &sandbox, "AWS4-HMAC-SHA256", "eu-west-1/s3")).await, "chunk");
    }
    assert_refused(&sandbox.send(signed(get("/files/a"), &sandbox, "AWS4-ECDSA-P256-SHA256", "s3")).await, "sigv4a");
    // The older form is what boto3 makes unless it is told otherwise.
    for version in ["s3v4", "s3"] {
        let url = boto3(&sandbox, "https://api.test", &format!("presign {version}")).await.ok();
        assert_refused(&sandbox.get(&url).await, "presigned");
    }
    assert_refused(&sandbox.get("/files/unsigned").await, "region");
    assert!(origin.seen().is_empty());
}

#[tokio::test]
async fn boto3_shows_a_refusal_in_each_of_its_protocols() {
    let origin = Origin::start().await;
    let rules = "rules = [{ action = 'deny', why = 'Tom & Jerry keep <this>' }]";
    let keyward = Keyward::start(origin.addr, &connection(&["api.test"], "", rules)).await;
    let sandbox = with_keys(&keyward, None).await;
    for task in ["delete welcome", "publish hello", "list_tables", "invoke report"] {
        let printed = boto3(&sandbox, "https://api.test", task).await.failed();
        assert!(printed.starts_with("An error occurred ("), "{task}: {printed}");
        assert_contains(&printed, "refused by policy");
        assert_contains(&printed, "Tom & Jerry keep <this>");
    }
    origin.assert_never_dialled();
}

#[tokio::test]
async fn other_services_get_a_signature_that_covers_the_body() {
    let answer = |seen: &Seen| match seen.body.starts_with(b"Action=") {
        true => http::Response::new(full("<PublishResponse><PublishResult/></PublishResponse>")),
        false => http::Response::new(full("{}")),
    };
    let origin = Origin::answering(Speaks::Http1, answer).await;
    let home = Home::new(&connection(&["api.test", "api.test:8443"], "", "")).reaching(origin.addr);
    let keyward = home.settings("limits.parked_body = '1MiB'").serve().await;
    let sandbox = with_keys(&keyward, None).await;
    for (endpoint, task, body, scope) in [
        ("https://api.test", "publish 'a b&c'", "Message=a+b%26c", "eu-west-1 sns"),
        ("https://api.test:8443", "list_tables", "{}", "eu-west-1 dynamodb"),
        ("https://api.test", "invoke 123456789012:function:report", "{}", "eu-west-1 lambda"),
    ] {
        boto3(&sandbox, endpoint, task).await.ok();
        assert!(origin.last().body.ends_with(body.as_bytes()), "{:?}", origin.last());
        assert_eq!(verified(&origin.last()).await, signed_for(scope));
    }

    let large = signed(post_json("/", "0".repeat((1 << 20) + 1)), &sandbox, "AWS4-HMAC-SHA256", "eu-west-1/sns");
    assert_eq!(sandbox.send(large).await.status, 413);
    assert_eq!(origin.seen().len(), 3);
}

#[tokio::test]
async fn a_session_token_is_signed_and_scrubbed_from_an_echo() {
    let echo = |seen: &Seen| http::Response::new(full(seen.header("x-amz-security-token").unwrap().to_owned()));
    let origin = Origin::answering(Speaks::Http1, echo).await;
    let keyward = Keyward::start(origin.addr, &connection(&["api.test"], "", "")).await;
    let sandbox = with_keys(&keyward, Some(OTHER_SECRET)).await;

    assert_eq!(boto3(&sandbox, "https://api.test", "get 'a//b c'").await.ok(), mask(OTHER_SECRET));
    let seen = origin.last();
    assert_eq!((&*seen.target, seen.header("x-amz-security-token")), ("/files/a//b%20c", Some(OTHER_SECRET)));
    assert_eq!(verified(&seen).await, signed_for("eu-west-1 s3"));
}

#[tokio::test]
async fn the_keys_sign_for_their_own_hosts_only() {
    let origin = Origin::start().await;
    let policy = connection(&["api.test"], "", "guard = 'off'\n[egress]\ndefault = 'allow'");
    let keyward = Keyward::start(origin.addr, &policy).await;
    let sandbox = with_keys(&keyward, Some(OTHER_SECRET)).await;

    sandbox.send(signed(get("https://other.test/"), &sandbox, "AWS4-HMAC-SHA256", "eu-west-1/s3")).await;
    sandbox
        .send(get("https://other.test/").header("authorization", bearer(&sandbox.env["AWS_SECRET_ACCESS_KEY"])))
        .await;
    for real in [Seaweed::KEY_ID, SECRET, OTHER_SECRET] {
        assert_lacks(&format!("{:?}", origin.seen()), real);
    }
}

#[tokio::test]
async fn the_manuals_recipe_takes_a_profiles_keys_from_the_aws_cli() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("credentials");
    // Real tokens are in base64.
    let (key_id, token) = (Seaweed::KEY_ID, format!("{OTHER_SECRET}/+=="));
    let profile = format!("aws_access_key_id={key_id}\naws_secret_access_key={SECRET}\naws_session_token={token}");
    fs::write(&file, format!("[agent]\n{profile}\n")).unwrap();

    let recipe =
        include_str!("../../docs/sources.md").lines().find(|line| line.contains("export-credentials")).unwrap();
    let variables = format!("'AWS_EC2_METADATA_DISABLED=true', 'AWS_SHARED_CREDENTIALS_FILE={}'", file.display());
    let recipe = recipe.replace(r#""aws""#, &format!("'env', {variables}, '{}'", program("aws")));
    let origin = Origin::start().await;
    let policy = connection(&["api.test"], "", &format!("[secrets.AWS_KEYS]\n{recipe}"));
    let keyward = Keyward::start(origin.addr, &policy).await;

    assert_eq!(boto3(&keyward.equipped().await, "https://api.test", "get welcome").await.ok(), "ok");
    assert_eq!(origin.last().header("x-amz-security-token"), Some(&*token));
    assert_eq!(verified(&origin.last()).await, signed_for("eu-west-1 s3"));
}
