//! What each caller may see and set. One org's agents and members see nothing of another's.

use super::auth::Actor;
use crate::approval::Question;
use crate::config::Name;
use crate::policy::{Level, Policy, Resource, Scope, Subject};
use crate::token::Role;

impl Actor {
    pub fn is_owner(&self) -> bool {
        self.holder.role == Role::Owner
    }

    /// The instance is everybody's.
    pub fn sees(&self, policy: &Policy, scope: &Scope) -> bool {
        let Ok(level) = policy.scopes.get(scope) else { return false };
        let is_open = |level: &Level| {
            level
                .operators
                .as_ref()
                .is_none_or(|operators| self.holder.email.as_ref().is_some_and(|own| operators.contains(own)))
        };
        match &self.lease {
            _ if self.is_owner() || *scope == Scope::Instance => true,
            Some(lease) => policy.reach(&lease.terms.agent).is_some_and(|reach| reach.is_within(scope)),
            None => org_of(policy, level) == self.holder.org.as_ref() && policy.scopes.chain(level).all(is_open),
        }
    }

    /// Its switches, and its rows in access lists.
    pub fn may_set(&self, policy: &Policy, scope: &Scope) -> bool {
        self.is_owner() || (self.holder.org.is_some() && *scope != Scope::Instance && self.sees(policy, scope))
    }

    /// Whether there is nobody's business to keep from this caller.
    pub fn sees_all(&self, policy: &Policy) -> bool {
        let is_flat =
            || !policy.scopes.has_orgs() && policy.scopes.levels().iter().all(|level| level.operators.is_none());
        self.is_owner() || (self.lease.is_none() && self.holder.org.is_none() && is_flat())
    }

    /// For a member or an owner.
    pub fn sees_subject(&self, policy: &Policy, subject: &Subject) -> bool {
        let owner = subject.connection.iter().map(|connection| &connection.owner);
        owner.chain(&subject.grants).any(|scope| self.sees(policy, scope))
    }

    /// One that the instance owns is seen by those on its list.
    pub fn sees_resource(&self, policy: &Policy, resource: &Resource) -> bool {
        self.is_owner()
            || (*resource.owner() != Scope::Instance && self.sees(policy, resource.owner()))
            || (*resource.owner() == Scope::Instance && !policy.scopes.has_orgs())
            || resource.listed().any(|scope| self.sees(policy, &scope))
    }

    pub fn may_read(&self, policy: &Policy, question: &Question) -> bool {
        let terms = &question.asked.terms;
        let is_of_another_org = |own: &Name| {
            policy.scopes.agent(&terms.agent).is_none_or(|level| org_of(policy, level).is_some_and(|org| org != own))
        };
        match self.holder.role {
            Role::Owner | Role::Relay => true,
            Role::Member => {
                question.names(self.holder.email.as_ref()) && !self.holder.org.as_ref().is_some_and(is_of_another_org)
            }
            Role::Agent => self.check_own(Some(&terms.agent), Some(&terms.conversation_id)).is_ok(),
            Role::Issuer | Role::Monitor => false,
        }
    }
}

fn org_of<'p>(policy: &'p Policy, level: &'p Level) -> Option<&'p Name> {
    policy.scopes.chain(level).find_map(|above| if let Scope::Org(name) = &above.scope { Some(name) } else { None })
}
