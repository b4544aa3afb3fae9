//! Questions that only named people can answer.

use crate::support::*;

const ONCALL: &str = "oncall@corp.example";
const FINANCE: &str = "finance@corp.example";

async fn start(rest: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let home = Home::new(&api(&format!("default = 'allow'\n{rest}"))).reaching(origin.addr);
    (origin, home.settings("approvals.hold = '100ms'").serve().await)
}

fn gate(scope: &str) -> String {
    format!("gate = {{ approvers = ['OnCall@corp.example'], scope = '{scope}' }}")
}

fn rule_for(approvers: &[&str]) -> String {
    format!("rules = [{{ methods = 'GET', action = 'ask', approvers = {approvers:?} }}]")
}

async fn allow_as(keyward: &Keyward, email: &str, question: &Value) -> Reply {
    keyward.answer_as(&keyward.token_for("member", Some(email)).await, question, json!({"decision": "allow"})).await
}

#[tokio::test]
async fn only_those_named_by_a_gate_or_a_rule_can_say_yes() {
    let behind = format!("[secrets.API_KEY]\nhosts = ['api.test']\n{}", gate("use"));
    for (policy, reason) in [(gate("use"), "gate"), (behind, "gate"), (rule_for(&[ONCALL]), "rule")] {
        let (origin, keyward) = start(&policy).await;
        let question = keyward.ask(&keyward.agent, get("/a")).await;
        assert_eq!((&question["reasons"], &question["approvers"]), (&json!([reason]), &json!([ONCALL])));

        assert_eq!(keyward.answer(&question, "allow").await.status, 403);
        assert_eq!(allow_as(&keyward, FINANCE, &question).await.status, 404);
        for (role, status) in [("owner", 403), ("member", 404)] {
            let token = keyward.token_for(role, Some(FINANCE)).await;
            let in_anothers_name = json!({"decision": "allow", "by": ONCALL});
            assert_eq!(keyward.answer_as(&token, &question, in_anothers_name).await.status, status);
        }
        origin.assert_never_dialled();

        assert_eq!(allow_as(&keyward, ONCALL, &question).await.ok().json()["answeredBy"], ONCALL);
        keyward.agent.get("/a").await.ok();
        keyward.ask(&keyward.agent, get("/a")).await;
        assert_eq!(origin.seen().len(), 1);
    }
}

#[tokio::test]
async fn a_gate_for_one_use_cannot_be_widened() {
    let (origin, keyward) = start(&gate("use")).await;
    let question = keyward.ask(&keyward.agent, get("/a")).await;
    let token = keyward.token_for("member", Some(ONCALL)).await;

    for lasts in ["conversation", "15m"] {
        let reply = json!({"decision": "allow", "lasts": lasts});
        assert_eq!(keyward.answer_as(&token, &question, reply).await.status, 422);
    }
    assert_eq!(keyward.ask(&keyward.agent, get("/a")).await, question);
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_gate_for_a_conversation_opens_for_that_one_until_the_gate_changes() {
    let (origin, keyward) = start(&gate("conversation")).await;
    let agent = keyward.env(&["--conversation", "one"]).await;
    allow_as(&keyward, ONCALL, &keyward.ask(&agent, get("/a")).await).await.ok();

    agent.get("/a").await.ok();
    agent.send(post("/b", "x")).await.ok();
    keyward.ask(&keyward.env(&["--conversation", "two"]).await, get("/a")).await;
    keyward
        .set_policy(&api(&format!("default = 'allow'\n{}", gate("conversation").replace("OnCall", "finance"))))
        .await;
    keyward.ask(&agent, get("/a")).await;
    assert_eq!(origin.targets(), ["/a", "/b"]);
}

#[tokio::test]
async fn disjoint_approvers_get_a_question_each_and_both_must_say_yes() {
    let (origin, keyward) = start(&format!("{}\n{}", gate("use"), rule_for(&[FINANCE]))).await;
    keyward.ask(&keyward.agent, get("/a")).await;

    for question in keyward.open_questions(2).await {
        assert_eq!(keyward.ask(&keyward.agent, get("/a")).await["state"], "pending");
        origin.assert_never_dialled();
        allow_as(&keyward, question["approvers"][0].as_str().unwrap(), &question).await.ok();
    }
    keyward.agent.get("/a").await.ok();
    keyward.ask(&keyward.agent, get("/a")).await;
    keyward.open_questions(2).await;
}

#[tokio::test]
async fn reasons_that_one_person_can_answer_share_a_question() {
    let (_origin, keyward) = start(&format!("{}\n{}", gate("use"), rule_for(&[FINANCE, ONCALL]))).await;
    keyward.ask(&keyward.agent, get("/a")).await;

    let question = keyward.question().await;
    assert_eq!((&question["reasons"], &question["approvers"]), (&json!(["rule", "gate"]), &json!([ONCALL])));
    allow_as(&keyward, ONCALL, &question).await.ok();
    keyward.agent.get("/a").await.ok();
}

#[tokio::test]
async fn a_member_sees_only_the_questions_that_name_them() {
    let (_origin, keyward) = start(&gate("use")).await;
    let question = keyward.ask(&keyward.agent, post("/a", "x")).await;
    let body = format!("GET /approvals/{}/body", question["id"].as_str().unwrap());

    for (email, listed, status) in [(ONCALL, json!([question]), 200), (FINANCE, json!([]), 404)] {
        let token = keyward.token_for("member", Some(email)).await;
        assert_eq!(keyward.admin_as(Some(&token), "GET /approvals", Value::Null).await.json()["approvals"], listed);
        assert_eq!(keyward.admin_as(Some(&token), &body, Value::Null).await.status, status);
    }
}

#[tokio::test]
async fn a_relay_must_name_an_approver() {
    let (_origin, keyward) = start(&gate("use")).await;
    let question = keyward.ask(&keyward.agent, get("/a")).await;
    let relay = keyward.token_for("relay", None).await;

    for (by, status) in [(None, 422), (Some(FINANCE), 403), (Some("ONCALL@corp.example"), 200)] {
        assert_eq!(keyward.answer_as(&relay, &question, json!({"decision": "allow", "by": by})).await.status, status);
    }
    keyward.agent.get("/a").await.ok();
}
