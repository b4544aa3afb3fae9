//! Policy in the store: edits through the API, pulls and pushes.

use super::*;

const MAIN: &str = "policies/main.toml";

fn denying() -> String {
    api("default = 'deny'")
}

#[tokio::test]
async fn edits_made_on_all_nodes_at_once_are_all_kept() {
    let (_origin, fleet) = start("").await;
    let load = Load::on(&fleet);

    let editors = fleet.nodes.iter().enumerate().map(async |(number, node)| {
        let ids = Vec::from_iter((0..15).map(|turn| format!("made_{number}_{turn}")));
        for id in &ids {
            let (line, table) = (format!("PUT /connectors/{id}"), json!({"hosts": [id.replace('_', "-") + ".test"]}));
            // An edit that is overtaken must say so.
            eventually("an edit to be taken", async || {
                let reply = node.admin(&line, table.clone()).await;
                (reply.status != 409).then(|| reply.ok())
            })
            .await;
        }
        ids
    });
    let ids = join_all(editors).await.concat();

    let version = fleet.nodes[0].status().await["policyVersion"].clone();
    for node in &fleet.nodes {
        assert_eq!(node.status().await["policyVersion"], version);
        let managed = node.document("policies/managed.toml").await;
        ids.iter().for_each(|id| assert_contains(&managed, &format!("[connectors.{id}]")));
    }
    load.assert_served().await;
}

#[tokio::test]
async fn a_push_needs_a_fresh_pull_and_a_pull_spares_unpushed_changes() {
    let (_origin, fleet) = start("").await;
    let [first, second, third] = fleet.nodes.each_ref().map(|node| &node.home);
    let status = async || {
        fleet.catch_up().await;
        fleet.agent.get("/").await.status
    };

    // A node does not follow its own files, and a home that has never pulled cannot push.
    third.write(MAIN, denying());
    assert_contains(&third.cli(&["policy", "push"]).await.failed(), "pull");
    second.cli(&["policy", "pull"]).await.ok();
    assert_eq!((second.read(MAIN), status().await), (reads(), 200));

    second.write(MAIN, api("defualt = 'deny'"));
    assert_contains(&second.cli(&["policy", "push"]).await.failed(), "main.toml:4");
    second.write(MAIN, denying());
    second.cli(&["policy", "push"]).await.ok();
    assert_eq!(status().await, 403);

    first.write(MAIN, allow_all());
    first.write("policies/extra.toml", OPEN_HOST);
    assert_contains(&first.cli(&["policy", "push"]).await.failed(), "changed since");
    assert_contains(&first.cli(&["policy", "pull"]).await.failed(), "--force");
    assert_eq!((first.read(MAIN), status().await), (allow_all(), 403));
    first.cli(&["policy", "pull", "--force"]).await.ok();
    assert_eq!((first.read(MAIN), first.path("policies/extra.toml").exists()), (denying(), false));

    fleet.nodes[2].admin("PUT /connectors/shop", json!({"hosts": ["shop.test"]})).await.ok();
    first.write(MAIN, allow_all());
    assert_contains(&first.cli(&["policy", "push"]).await.failed(), "changed since");
    second.cli(&["policy", "pull"]).await.ok();
    assert_contains(&second.read("policies/managed.toml"), "shop.test");
}

#[tokio::test]
async fn another_machine_pulls_and_pushes_through_the_balancer() {
    let (_origin, fleet) = start("").await;
    let laptop = Home::new("").env("KEYWARD_URL", &format!("http://{}", fleet.admin)).env("KEYWARD_TOKEN", OWNER_TOKEN);

    laptop.cli(&["policy", "pull", "--force"]).await.ok();
    assert_eq!(laptop.read(MAIN), reads());
    for (policy, status) in [(denying(), 403), (allow_all(), 200), (denying(), 403)] {
        laptop.write(MAIN, policy);
        laptop.cli(&["policy", "push"]).await.ok();
        fleet.catch_up().await;
        assert_eq!(fleet.agent.get("/").await.status, status);
    }
}

#[tokio::test]
async fn of_pushes_that_race_from_one_base_one_is_taken() {
    let (_origin, fleet) = start("").await;

    for round in 0..10 {
        let version = fleet.nodes[0].admin("GET /policy", Value::Null).await.ok().json()["version"].clone();
        let text = |number: usize| format!("{}[connectors.by_{round}_{number}]\nhosts = 'shop.test'", reads());
        let push = |number| json!({"version": version, "files": {MAIN: text(number)}});
        let replies = join_all((0..3).map(|number| fleet.nodes[number].admin("PUT /policy", push(number)))).await;

        let winner = replies.iter().position(|reply| reply.status == 200).unwrap();
        assert_eq!(replies.iter().filter(|reply| reply.status == 409).count(), 2, "{replies:?}");
        assert_eq!(fleet.nodes[round % 3].document(MAIN).await, text(winner));
    }
}
