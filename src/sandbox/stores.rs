//! Where a machine keeps credentials, and the sockets that lead out of a sandbox.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::files::{entries, is_dotted, subfolders};

const STORES_IN_HOME: &str = ".keyward .ssh .gnupg .aws .azure .kube .docker .oci .netrc .git-credentials .npmrc .yarnrc.yml \
    .pypirc .pgpass .my.cnf .s3cfg .boto .vault-token .terraformrc .terraform.d/credentials.tfrc.json .password-store \
    .pki .mozilla .thunderbird .Xauthority .op .fly .sentryclirc .databrickscfg .gem/credentials .m2/settings.xml \
    .gradle/gradle.properties .cargo/credentials .cargo/credentials.toml .cache/huggingface/token \
    .cache/huggingface/stored_tokens .huggingface .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json \
    .local/share/keyrings .local/share/kwalletd .local/share/fish/fish_history .local/share/atuin \
    .local/share/com.vercel.cli .local/share/opencode/auth.json .wrangler .zhistory .histfile .bash_sessions .zsh_sessions";
const STORES_IN_CONFIG: &str = "gh hub glab-cli tea git/credentials gcloud doctl op rclone sops stripe netlify .wrangler \
    github-copilot containers/auth.json helm/registry pypoetry/auth.toml 1Password Bitwarden google-chrome chromium BraveSoftware";
const STORES_OF_SYSTEM: &str = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssl/private /etc/ssh \
    /etc/kubernetes /etc/wireguard /etc/NetworkManager/system-connections /var/lib/docker /var/lib/kubelet";
/// Each moves one of the stores.
const STORE_VARIABLES: &str = "KUBECONFIG AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE DOCKER_CONFIG NETRC \
    GOOGLE_APPLICATION_CREDENTIALS CLOUDSDK_CONFIG GH_CONFIG_DIR GNUPGHOME HISTFILE XAUTHORITY PGPASSFILE PASSWORD_STORE_DIR \
    SOPS_AGE_KEY_FILE BITWARDENCLI_APPDATA_DIR OP_CONFIG_DIR";

pub fn credential_stores(user_home: Option<&Path>) -> Vec<PathBuf> {
    // HOME need not be the account's own, and root can read everybody's.
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let (uid, is_root) = (rustix::process::geteuid().as_raw().to_string(), rustix::process::geteuid().is_root());
    let own =
        accounts.lines().filter(|line| line.split(':').nth(2) == Some(&uid)).filter_map(|line| line.split(':').nth(5));
    let others = if is_root { subfolders(Path::new("/home")) } else { Vec::new() };
    let homes: BTreeSet<_> = own.map(PathBuf::from).chain(others).chain(user_home.map(Into::into)).collect();

    let under = |folder: PathBuf, names: &'static str| names.split_whitespace().map(move |name| folder.join(name));
    let configs =
        homes.iter().map(|home| home.join(".config")).chain(std::env::var_os("XDG_CONFIG_HOME").map(Into::into));
    let is_history = |file: &PathBuf| is_dotted(file) && file.as_os_str().as_encoded_bytes().ends_with(b"_history");
    let moved = STORE_VARIABLES.split_whitespace().filter_map(std::env::var_os);
    (homes.iter().flat_map(|home| under(home.clone(), STORES_IN_HOME)))
        .chain(homes.iter().flat_map(|home| entries(home)).filter(is_history))
        .chain(configs.flat_map(|config| under(config.clone(), STORES_IN_CONFIG).chain([config.join("Bitwarden CLI")])))
        .chain(under(PathBuf::new(), STORES_OF_SYSTEM).filter(|_| is_root))
        .chain(moved.flat_map(|paths| std::env::split_paths(&paths).collect::<Vec<_>>()))
        .filter(|store| store.exists())
        .collect()
}

/// A socket can be reached through a read-only mount.
pub fn host_sockets() -> BTreeSet<PathBuf> {
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
    let paths = table.lines().filter_map(|line| line.get(line.find(" /")? + 1..)).map(PathBuf::from);
    let paths = paths.collect::<BTreeSet<_>>().into_iter();
    paths.filter(|path| path.metadata().is_ok_and(|file| file.file_type().is_socket())).collect()
}
