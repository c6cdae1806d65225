//! Deletion, replacement and corruption of the `local` store's files, and crashes of its writers.
#![cfg(feature = "local")]

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use hallpass::inspect::State;
use hallpass::{Error, Locks, Loss};
use tempfile::{TempDir, tempdir};

const DATA: &str = "hallpass";
const NOTIFICATIONS: &str = "hallpass-hints";

fn url(directory: &Path) -> String {
    format!("local:{}?max_lease=2s", directory.display())
}

/// Fails if there is a quarantine.
async fn connect_without_quarantine(url: &str) -> Result<Locks, Error> {
    let builder = Locks::builder(url).quarantine_wait(Duration::ZERO);
    builder.connect().await
}

async fn connect(directory: &Path) -> Locks {
    connect_without_quarantine(&url(directory)).await.unwrap()
}

async fn get_connect_error(url: &str) -> String {
    match Locks::connect(url).await.err() {
        Some(Error::Config(text)) => text,
        other => panic!("expected a configuration error, got {other:?}"),
    }
}

fn list_files(directory: &Path, kind: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .flatten()
        .map(|it| it.path());
    let of_kind = paths.filter(|path| path.extension().is_some_and(|it| it == kind));
    of_kind.collect()
}

fn data_file(directory: &Path) -> PathBuf {
    let [file] = list_files(directory, DATA).try_into().unwrap();
    file
}

/// A store that no client has open: a copy of one that was taken while "job" was held.
async fn abandoned_store() -> (TempDir, PathBuf, u64) {
    let (source, copy) = (tempdir().unwrap(), tempdir().unwrap());
    let locks = connect(source.path()).await;
    let guard = locks.lock("job").await.unwrap();
    let original = data_file(source.path());
    let file = copy.path().join(original.file_name().unwrap());
    fs::write(&file, snapshot(&original)).unwrap();
    (copy, file, guard.token())
}

fn snapshot(file: &Path) -> Vec<u8> {
    let write_lock = File::open(file).unwrap();
    write_lock.lock().unwrap();
    let bytes = fs::read(file).unwrap();
    write_lock.unlock().unwrap();
    bytes
}

fn move_to_earlier_boot(file: &Path) -> PathBuf {
    let earlier = file.with_file_name(format!("hallpass.earlier-boot.{DATA}"));
    fs::rename(file, &earlier).unwrap();
    earlier
}

/// Calls `damage` under a holder, with the directory and the data as it was before the grant.
async fn assert_holder_stops_before_next_grant(damage: impl FnOnce(&Path, &[u8])) {
    let root = tempdir().unwrap();
    fs::create_dir(root.path().join("first")).unwrap();
    symlink("first", root.path().join("current")).unwrap();
    let directory = root.path().join("current/store");
    let first = connect(&directory).await;
    let before = snapshot(&data_file(&directory));
    let old = first.lock("job").await.unwrap();

    damage(&directory, &before);

    let second = Locks::connect(&url(&directory)).await.unwrap();
    let new = second.lock("job").await.unwrap();
    assert!(!old.is_held());
    assert_eq!(old.grace_left(), Duration::ZERO);
    assert!(matches!(old.lost().await, Loss::DataLost));
    assert!(new.token() > old.token());
    let token = new.token();
    drop(old);
    new.release().await.unwrap();
    assert!(first.lock("job").await.unwrap().token() > token);
}

#[tokio::test]
async fn deleting_the_data_file_under_a_holder() {
    assert_holder_stops_before_next_grant(|directory, _| {
        fs::remove_file(data_file(directory)).unwrap()
    })
    .await;
}

#[tokio::test]
async fn deleting_the_directory_under_a_holder() {
    assert_holder_stops_before_next_grant(|directory, _| {
        let parent = directory.parent().unwrap().canonicalize().unwrap();
        let removed = parent.with_file_name("removed");
        // Moved first, because a live client would put files back while it is being emptied.
        fs::rename(directory, &removed).unwrap();
        fs::remove_dir_all(removed).unwrap();
    })
    .await;
}

#[tokio::test]
async fn pointing_a_link_elsewhere_under_a_holder() {
    assert_holder_stops_before_next_grant(|directory, _| {
        let current = directory.parent().unwrap();
        fs::create_dir(current.with_file_name("second")).unwrap();
        symlink("second", current.with_file_name("next")).unwrap();
        fs::rename(current.with_file_name("next"), current).unwrap();
    })
    .await;
}

#[tokio::test]
async fn moving_a_backup_into_place_under_a_holder() {
    assert_holder_stops_before_next_grant(|directory, before| {
        fs::write(directory.join("backup"), before).unwrap();
        fs::rename(directory.join("backup"), data_file(directory)).unwrap();
    })
    .await;
}

#[tokio::test]
async fn copying_a_backup_over_the_file_under_a_holder() {
    assert_holder_stops_before_next_grant(|directory, before| {
        let file = data_file(directory);
        let write_lock = File::open(&file).unwrap();
        write_lock.lock().unwrap();
        let length = write_lock.metadata().unwrap().len();
        let mut padded = before.to_vec();
        padded.resize(length as usize, 0);
        fs::write(file, padded).unwrap();
        write_lock.unlock().unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_shorter_max_lease_cannot_shorten_the_quarantine() {
    let root = tempdir().unwrap();
    let store = format!("local:{}", root.path().display());
    let locks = connect_without_quarantine(&format!("{store}?max_lease=1h")).await;
    let _guard = locks.as_ref().unwrap().lock("job").await.unwrap();
    fs::remove_file(data_file(root.path())).unwrap();
    let text = get_connect_error(&format!("{store}?max_lease=1s")).await;
    assert!(text.contains("set max_lease=1h"), "{text}");
}

#[tokio::test]
async fn first_use_is_not_quarantined_by_another_namespace() {
    let root = tempdir().unwrap();
    let mut held = Vec::new();
    for (directory, namespace) in [("a", "."), ("a", ".."), ("a", "x:y"), ("b", ".")] {
        let url = format!(
            "{}&namespace={namespace}",
            url(&root.path().join(directory))
        );
        let locks = connect_without_quarantine(&url).await.unwrap();
        let guard = locks.lock("job").try_acquire().await.unwrap();
        held.push((guard.expect("it is another store"), locks));
    }
    assert_eq!(list_files(&root.path().join("a"), DATA).len(), 3);
}

#[tokio::test]
async fn a_reboot_frees_everything_and_reads_no_torn_file() {
    let (root, file, token) = abandoned_store().await;
    let earlier = move_to_earlier_boot(&file);
    let torn = File::options().write(true).open(&earlier).unwrap();
    torn.set_len(5000).unwrap();

    let locks = connect(root.path()).await;
    let guard = locks.lock("job").try_acquire().await.unwrap().unwrap();
    assert!(guard.token() > token);
    assert!(!earlier.exists());
}

#[tokio::test]
async fn tokens_rise_when_a_reboot_sets_the_clock_back() {
    let (root, file, _) = abandoned_store().await;
    let last_write = SystemTime::now() + Duration::from_secs(3600);
    let earlier = File::open(move_to_earlier_boot(&file)).unwrap();
    earlier.set_modified(last_write).unwrap();

    let locks = connect(root.path()).await;
    let token = locks.lock("job").await.unwrap().token();
    assert!(u128::from(token) > last_write.duration_since(UNIX_EPOCH).unwrap().as_micros());
}

#[tokio::test]
async fn a_live_file_of_another_boot_id_is_rejected() {
    let (other, own) = (tempdir().unwrap(), tempdir().unwrap());
    let _locks = connect(other.path()).await;
    let other_boot = own.path().join(format!("hallpass.other-boot.{DATA}"));
    fs::hard_link(data_file(other.path()), other_boot).unwrap();
    let text = get_connect_error(&url(own.path())).await;
    assert!(text.contains("another boot id"), "{text}");
}

#[tokio::test]
async fn an_unknown_format_is_rejected() {
    let (root, file, _) = abandoned_store().await;
    let (known, unknown) = (b"hallpass format 1", b"hallpass format 7");
    let mut bytes = fs::read(&file).unwrap();
    while let Some(at) = bytes.windows(known.len()).position(|it| it == known) {
        bytes[at..][..known.len()].copy_from_slice(unknown);
    }
    fs::write(&file, bytes).unwrap();
    let text = get_connect_error(&url(root.path())).await;
    assert!(text.contains("format version 7"), "{text}");
}

#[tokio::test]
async fn a_foreign_file_is_rejected_and_kept() {
    let (root, file, _) = abandoned_store().await;
    for content in ["notes".to_owned(), "notes".repeat(10_000)] {
        fs::write(&file, &content).unwrap();
        let text = get_connect_error(&url(root.path())).await;
        assert!(text.contains("not written by hallpass"), "{text}");
        assert_eq!(fs::read_to_string(&file).unwrap(), content);
    }
    let text = get_connect_error(&url(&file)).await;
    assert!(text.contains("where the directory should be"), "{text}");
}

#[tokio::test]
async fn inspection_creates_no_directory_and_detects_creation_and_deletion() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("locks");
    let inspector = Locks::builder(url(&directory)).inspector().await.unwrap();
    assert!(inspector.status("a").await.unwrap().holders.is_empty());
    assert_eq!(inspector.state().await.unwrap(), State::Open);
    assert!(!directory.exists());

    let locks = connect(&directory).await;
    let _guard = locks.lock("a").await.unwrap();
    assert_eq!(inspector.status("a").await.unwrap().holders.len(), 1);

    fs::rename(&directory, parent.path().join("moved")).unwrap();
    assert_ne!(inspector.state().await.unwrap(), State::Open);
}

#[tokio::test]
async fn a_long_path_and_the_longest_name_work() {
    let root = tempdir().unwrap();
    let directory = root.path().join(vec!["d".repeat(200); 5].join("/"));
    let (first, second) = (connect(&directory).await, connect(&directory).await);
    let name = "n".repeat(512);
    let guard = first.lock(&name).await.unwrap();
    assert!(second.lock(&name).try_acquire().await.unwrap().is_none());
    let token = guard.token();
    let (next, released) = tokio::join!(second.lock(&name).into_future(), guard.release());
    released.unwrap();
    assert!(next.unwrap().token() > token);
}

#[tokio::test]
async fn files_get_the_write_permissions_of_the_directory() {
    for (directory_mode, file_mode) in [(0o755, 0o600), (0o2770, 0o660), (0o1777, 0o600)] {
        let root = tempdir().unwrap();
        fs::set_permissions(root.path(), Permissions::from_mode(directory_mode)).unwrap();
        let locks = connect(root.path()).await;
        let _guard = locks.lock("job").await.unwrap();
        for file in [
            &data_file(root.path()),
            &list_files(root.path(), NOTIFICATIONS)[0],
        ] {
            let mode = fs::metadata(file).unwrap().permissions().mode();
            assert_eq!(mode & 0o777, file_mode, "{file:?}");
        }
    }
}

#[tokio::test]
async fn a_child_process_inherits_no_file() {
    let root = tempdir().unwrap();
    let locks = connect(root.path()).await;
    let _guard = locks.lock("job").await.unwrap();
    let output = Command::new("ls").args(["-l", "/proc/self/fd"]).output();
    let open = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(open.contains("pipe:"), "{open}");
    assert!(!open.contains(root.path().to_str().unwrap()), "{open}");
}

#[tokio::test]
async fn a_frozen_writer_makes_the_store_unavailable_and_blocks_no_thread() {
    let root = tempdir().unwrap();
    let locks = connect(root.path()).await;
    let frozen = File::open(data_file(root.path())).unwrap();
    frozen.lock().unwrap();
    let result = locks.lock("job").try_acquire().await;
    assert!(matches!(result, Err(Error::Unavailable(_))));
    frozen.unlock().unwrap();
    assert!(locks.lock("job").wait_forever().await.unwrap().is_held());
}

/// Runs itself again as a child process that makes large writes until it is killed.
#[tokio::test]
async fn a_kill_in_mid_write_leaves_a_whole_store() {
    const WRITER_VARIABLE: &str = "HALLPASS_TEST_VICTIM_OF";
    let names = || (0..200).map(|number| format!("{number:0>400}"));
    if let Some(directory) = std::env::var_os(WRITER_VARIABLE) {
        let locks = connect(Path::new(&directory)).await;
        loop {
            let guards = join_all(names().map(|name| locks.read(name).into_future())).await;
            println!("\nwriting");
            drop(guards);
        }
    }

    let root = tempdir().unwrap();
    let locks = connect(root.path()).await;
    let kept = locks.lock("kept").await.unwrap();
    let pipes = list_files(root.path(), NOTIFICATIONS).len();
    let write_lock = File::open(data_file(root.path())).unwrap();
    for round in 0..10 {
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .args(["a_kill_in_mid_write_leaves_a_whole_store", "--nocapture"])
            .env(WRITER_VARIABLE, root.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "writing"));
        while write_lock.try_lock().is_ok() {
            write_lock.unlock().unwrap();
            std::thread::sleep(Duration::from_micros(100));
        }
        std::thread::sleep(Duration::from_micros(200) * round);
        writer.kill().unwrap();
        writer.wait().unwrap();
    }

    let all = locks.lock_all(names()).await.unwrap();
    assert!(all.token() > kept.token());
    assert!(kept.is_held());
    let other = connect(root.path()).await;
    assert!(other.lock("kept").try_acquire().await.unwrap().is_none());
    assert_eq!(list_files(root.path(), NOTIFICATIONS).len(), 2 * pipes);
}

#[test]
#[allow(unsafe_code, reason = "the standard library has no fork")]
fn inherited_and_new_inspectors_work_in_a_forked_child() {
    let new_runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build().unwrap()
    };
    let directory = tempfile::tempdir().unwrap();
    let url = format!("local:{}", directory.path().display());
    let runtime = new_runtime();
    let locks = runtime.block_on(Locks::connect(&url)).unwrap();
    let guard = runtime.block_on(async { locks.lock("job").await }).unwrap();
    let inherited = locks.inspector();
    runtime.block_on(inherited.status("job")).unwrap();

    // SAFETY: the child uses only a new runtime and the inspectors, and ends with `_exit`.
    let child_id = unsafe { libc::fork() };
    assert_ne!(child_id, -1);
    if child_id == 0 {
        let check = std::panic::AssertUnwindSafe(|| {
            new_runtime().block_on(async {
                let new = Locks::builder(&url).inspector().await.unwrap();
                for inspector in [&inherited, &new] {
                    let status = inspector.status("job").await.unwrap();
                    assert_eq!(status.holders[0].token, guard.token());
                }
            });
        });
        // SAFETY: neither call takes a pointer. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(30);
            libc::_exit(std::panic::catch_unwind(check).is_err().into());
        }
    }
    let mut exit_status = -1;
    // SAFETY: the pointer is to a live integer.
    unsafe { libc::waitpid(child_id, &raw mut exit_status, 0) };
    assert_eq!(exit_status, 0);
    assert!(guard.is_held());
    runtime.block_on(guard.release()).unwrap();
}
