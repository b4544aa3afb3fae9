//! `/events`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{Stream, stream};

use super::auth::Actor;
use super::error::Params;
use crate::app::App;

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// `false` leaves out `request.refused`.
    refusals: Option<bool>,
}

/// Ends when its token or session ends or it has missed a question, so that the client knows to list them afresh.
pub async fn stream(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(Filter { refusals }): Params<Filter>,
) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    let events = stream::unfold(
        (app.events.listen(refusals.unwrap_or(true)), app, actor),
        async |(mut listener, app, actor)| {
            loop {
                let event = listener.next().await?;
                actor.is_still_admitted(&app).await.then_some(())?;
                let question = event.question.as_ref().and_then(|id| app.approvals.ledger.get(id));
                if actor.is_owner() || question.is_some_and(|question| actor.may_read(&app.policy.current(), &question))
                {
                    return Some((
                        Ok(Event::default().event(event.kind).data(event.data.to_string())),
                        (listener, app, actor),
                    ));
                }
            }
        },
    );
    Sse::new(events).keep_alive(KeepAlive::default())
}
