//! A backup: one moment of the store, as lines of JSON that either database can take. Sealed values stay sealed.

use std::collections::BTreeMap;
use std::io::{BufRead, Write};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Column, Executor, Row, ValueRef};

use super::{MIGRATIONS, Store, keys};
use crate::home::Home;
use crate::settings;

/// Of the others, `documents` goes in the heading, and the rest hold what passes, or the audit log.
const TABLES: &str = "keys secrets removed_secrets grants leases tokens suspensions narrowings questions releases deliveries \
    changes last_uses tallies";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    /// The first.
    KeywardBackup(Heading),
    Row(String, Map<String, Value>),
    /// The last, with the number of rows.
    End(usize),
}

#[derive(Deserialize, Serialize)]
pub struct Heading {
    /// The latest migration.
    format: i64,
    /// The settings and the policy, by their names in the home.
    pub files: BTreeMap<String, String>,
}

fn newest_format() -> i64 {
    MIGRATIONS.iter().map(|migration| migration.version).max().unwrap_or_default()
}

fn put(out: &mut impl Write, line: &Line) -> Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    Ok(writeln!(out)?)
}

/// Columns are whole numbers or text, and only text can be null.
fn fields(row: &AnyRow) -> Result<Map<String, Value>> {
    let value = |at: usize| match row.try_get_raw(at)?.is_null() {
        true => Ok(Value::Null),
        false => row.try_get::<i64, _>(at).map(Value::from).or_else(|_| row.try_get::<String, _>(at).map(Value::from)),
    };
    row.columns().iter().map(|column| Ok((column.name().into(), value(column.ordinal())?))).collect()
}

/// Gives the number of rows.
pub async fn write(store: &Store, files: BTreeMap<String, String>, out: &mut impl Write) -> Result<usize> {
    put(out, &Line::KeywardBackup(Heading { format: newest_format(), files }))?;
    let (mut snapshot, mut count) = (store.db.begin().await?, 0);
    if store.is_shared() {
        snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
    }
    for table in TABLES.split_whitespace() {
        let mut rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *snapshot);
        while let Some(row) = rows.try_next().await? {
            put(out, &Line::Row(table.into(), fields(&row)?))?;
            count += 1;
        }
    }
    put(out, &Line::End(count)).map(|()| count)
}

pub struct Reader<R> {
    pub heading: Heading,
    lines: std::io::Lines<R>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(from: R) -> Result<Self> {
        let mut lines = from.lines();
        let first = lines.next().and_then(|line| serde_json::from_str(&line.ok()?).ok());
        let Some(Line::KeywardBackup(heading)) = first else { bail!("that is no backup of Keyward's") };
        ensure!(heading.format <= newest_format(), "that backup was written by a newer Keyward");
        Ok(Self { heading, lines })
    }

    /// Into an empty store, all or nothing. `documents` is the policy, for a shared one; `finish` has the last word.
    pub async fn restore(
        mut self,
        (home, settings): (&Home, &settings::Store),
        documents: &BTreeMap<String, String>,
        finish: impl FnOnce() -> Result<()>,
    ) -> Result<usize> {
        let store = Store::connect(home, settings, false).await?;
        ensure!(
            !store.is_used().await,
            "this store is in use (any earlier command fills it), and a restore never overwrites; restore into a new home or database"
        );
        // Rows go in as the format that they were taken from, and later migrations then treat them as any others.
        MIGRATIONS.run_to(self.heading.format, &store.db).await?;
        let (mut transaction, mut count) = (store.db.begin().await?, 0);
        loop {
            let line = self.lines.next().and_then(|line| serde_json::from_str(&line.ok()?).ok());
            let (table, row) = match line {
                Some(Line::Row(table, row)) if is_known(&table, &row) => (table, row),
                Some(Line::End(total)) if total == count => break,
                _ => bail!("the backup is damaged or cut short, at line {}", count + 2),
            };
            if let Some((purpose, sealed)) = keys::sealed_in(&table, &row) {
                store
                    .unseal(&purpose, sealed)
                    .context("a restore needs the master key that the backup was made under")?;
            }
            insert(&mut transaction, &table, &row).await?;
            count += 1;
        }
        for (name, content) in documents.iter().filter(|_| store.is_shared()) {
            sqlx::query("INSERT INTO documents VALUES ($1, $2)")
                .bind(name)
                .bind(content)
                .execute(&mut *transaction)
                .await?;
        }
        finish()?;
        transaction.commit().await?;
        Ok(count)
    }
}

/// These names go into SQL.
fn is_known(table: &str, row: &Map<String, Value>) -> bool {
    let is_name = |column: &String| column.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    TABLES.split_whitespace().any(|known| known == table) && row.keys().all(is_name)
}

async fn insert(db: &mut sqlx::AnyConnection, table: &str, row: &Map<String, Value>) -> Result<()> {
    let names = Vec::from_iter(row.keys().map(String::as_str)).join(", ");
    let places = Vec::from_iter((1..=row.len()).map(|number| format!("${number}"))).join(", ");
    let query = sqlx::query(AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES ({places})")));
    let query = row.values().fold(query, |query, value| match value.as_i64() {
        Some(number) => query.bind(number),
        None => query.bind(value.as_str()),
    });
    query.execute(db).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use sqlx::{Connection, SqliteConnection};

    use super::*;

    #[tokio::test]
    async fn no_table_is_forgotten_by_a_backup_or_by_a_rotation_of_the_key() {
        let mut db = SqliteConnection::connect("sqlite::memory:").await.unwrap();
        MIGRATIONS.run(&mut db).await.unwrap();
        let query = "SELECT name, 'sealed' IN (SELECT name FROM pragma_table_info(own.name)) FROM sqlite_schema AS own \
            WHERE type = 'table'";
        let tables: Vec<(String, bool)> = sqlx::query_as(query).fetch_all(&mut db).await.unwrap();
        let left_out = "_sqlx_migrations audit bodies counters documents notices passes shipped";

        assert_eq!(tables.len(), TABLES.split_whitespace().chain(left_out.split(' ')).count(), "{tables:?}");
        for (table, is_sealed) in tables {
            assert!(TABLES.split_whitespace().chain(left_out.split(' ')).any(|known| known == table), "{table}");
            assert_eq!(keys::SEALED.iter().any(|(known, ..)| *known == table), is_sealed, "{table}");
        }
    }
}
