//! What every peer is measured against: certificates, files, and an nginx origin that wants the credential.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use hudsucker::rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256,
};
use tempfile::TempDir;

use crate::backend;
use crate::process::{Process, free_port};

pub const SECRET: &str = "sk-bench-7Qw2Zr9LmXv4Tb8NcY1pHd6KfJ3sGa5UeR0o";
pub const LOAD_CORE: &str = "0";
pub const BULK: usize = 100 << 20;

pub struct Stage {
    pub origin: u16,
    /// The same origin, 50 ms away.
    pub far_origin: u16,
    /// The same origin, without HTTP/2.
    pub http1_origin: u16,
    _nginx: Process,
    folder: TempDir,
}

impl Stage {
    pub fn new() -> Result<Self> {
        let folder = TempDir::new()?;
        // nginx and Squid give up root.
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777))?;
        let root = folder.path().display();
        write_certificates(folder.path(), &["localhost", "*.bench.test"])?;
        write_files(folder.path())?;
        let (origin, backend, small) = (free_port()?, backend::start()?, text(1024).replace(['"', '\n'], " "));
        let http1_origin = free_port()?;
        let server = format!(
            "upstream backend {{ server 127.0.0.1:{backend}; keepalive 64; }}
             server {{
               listen 127.0.0.1:{origin} ssl http2 backlog=4096; listen 127.0.0.1:{http1_origin} ssl;
               access_log off; root {root}; large_client_header_buffers 4 128k;
               http2_max_concurrent_streams 256; http2_body_preread_size 1m; client_body_buffer_size 1m;
               if ($uri = /token) {{ return 200 '{{\"access_token\":\"{SECRET}\",\"expires_in\":3600}}'; }}
               if ($http_authorization !~ '^(Bearer |AWS4-HMAC-SHA256 Credential=){SECRET}') {{ return 401; }}
               location /v1/ {{ return 200 '{small}'; }}
               location /v1/echo {{ return 200 $http_authorization; }}
               location /v1/files/ {{ alias {root}/; }}
               location /v1/gzip/ {{ alias {root}/; add_header Content-Encoding gzip; }}
               location /v1/br/ {{ alias {root}/; add_header Content-Encoding br; }}
               location /v1/backend/ {{
                 proxy_pass http://backend;
                 proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_upgrade;
               }}
             }}"
        );
        let _nginx = nginx(folder.path(), LOAD_CORE, origin, &server)?;
        Ok(Self { origin, far_origin: backend::far(origin)?, http1_origin, _nginx, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

pub fn nginx(folder: &Path, core: &str, port: u16, server: &str) -> Result<Process> {
    let (root, file) = (folder.display(), folder.join(format!("nginx-{port}.conf")));
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {root}/{kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid {root}/nginx-{port}.pid; error_log stderr;
         events {{ worker_connections 16384; }}
         http {{
           {temporary}
           ssl_certificate {root}/origin.pem; ssl_certificate_key {root}/origin.key;
           ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; ssl_session_tickets off;
           keepalive_requests 1000000000; keepalive_timeout 600s; client_max_body_size 0;
           open_file_cache max=16; output_buffers 2 256k; http2_chunk_size 16k;
           proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;
           {server}
         }}"
    );
    fs::write(&file, config)?;
    Process::start(core, &["nginx", "-e", "stderr", "-c", &file.to_string_lossy()], port, folder)
}

pub fn write_certificates(folder: &Path, hosts: &[&str]) -> Result<()> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    params.distinguished_name.push(DnType::CommonName, "Benchmark CA");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)?;
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let origin = CertificateParams::new(hosts)?.signed_by(&key, &ca)?;
    for (name, pem) in [
        ("ca.pem", ca.pem()),
        ("ca.key", ca.key().serialize_pem()),
        ("origin.pem", origin.pem()),
        ("origin.key", key.serialize_pem()),
    ] {
        fs::write(folder.join(name), pem)?;
    }
    Ok(())
}

fn write_files(folder: &Path) -> Result<()> {
    let mut bulk = vec![0; BULK];
    fastrand::Rng::with_seed(1).fill(&mut bulk);
    fs::write(folder.join("binary"), bulk)?;
    fs::write(folder.join("text"), text(BULK))?;
    let page = text(16 << 10);
    flate2::write::GzEncoder::new(fs::File::create(folder.join("page.gz"))?, Default::default())
        .write_all(page.as_bytes())?;
    brotli::CompressorWriter::new(fs::File::create(folder.join("page.br"))?, 4096, 5, 22).write_all(page.as_bytes())?;
    Ok(())
}

/// Lines of JSON with random ids, as an API would list them.
pub fn text(length: usize) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(2), String::new());
    while text.len() < length {
        let (id, amount): (String, _) = ((0..24).map(|_| random.alphanumeric()).collect(), random.u32(..100_000));
        text += &format!(
            r#"{{"id":"ch_{id}","object":"charge","amount":{amount},"currency":"eur","status":"succeeded","task":"risk-check"}}"#
        );
        text.push('\n');
    }
    text.truncate(length);
    text
}

/// A JSON object of about that length, whose `amount` the body rules allow.
pub fn order(length: usize) -> String {
    let text = text(length);
    let charges: Vec<_> = text.lines().filter(|line| line.ends_with('}')).collect();
    format!(r#"{{"amount":1200,"charges":[{}]}}"#, charges.join(","))
}
