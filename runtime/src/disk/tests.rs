use std::time::{Duration, SystemTime};

use super::*;

fn chain(first_token: u32, pages: usize) -> Chain {
    Chain::new(Key::of(b""), (first_token..).take(32 * pages).collect(), |_, end| end)
}

#[test]
fn a_file_has_the_documented_format_and_no_change_of_it_goes_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("record");
    let key = Key([7; 32]);
    record::write(&path, key, b"123456789", SystemTime::now()).unwrap();
    // This is CRC-32's check value.
    let checksum = 0xCBF4_3926_u32.to_le_bytes();
    let whole = [&b"TALLOWPG\x01\0\0\0"[..], &checksum, &9_u64.to_le_bytes(), &[7; 32], b"123456789"].concat();
    assert_eq!(std::fs::read(&path).unwrap(), whole);

    let read = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        let mut contents = vec![1; 100];
        record::read(&path, key, &mut contents).ok().map(|()| contents)
    };
    assert_eq!(read(&whole).unwrap(), b"123456789");
    assert_eq!(read(&[&whole[..], &[0]].concat()), None);
    for index in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[index] ^= 1;
        assert_eq!((read(&damaged), read(&whole[..index])), (None, None), "byte {index}");
    }
}

#[test]
fn the_least_recently_used_go_first_and_a_prefix_outlives_what_builds_on_it() {
    let folder = tempfile::tempdir().unwrap();
    // It is trimmed to 15 files.
    let store = Store::open(folder.path(), 16 * 4096).unwrap();
    store.set_model([0; 32], "", "model");
    let keep = |chain: &Chain, second: u64| {
        let began = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let uses = Vec::from_iter((0..chain.pages()).map(|page| Use::at_depth(chain.page(page), began, page)));
        let WriteReply::Missing(missing) = store.serve_write(WriteRequest::Touch(uses.clone())) else { panic!() };
        for index in missing {
            store.serve_write(WriteRequest::Write(uses[index], vec![0; 100]));
        }
    };
    let pages_found = |chain: &Chain| {
        let (reply, replies) = flume::unbounded();
        store.serve_read(ReadRequest::Search(
            Search { chain: chain.clone(), first_page: 0, checkpoint_lens: None },
            reply,
        ));
        let Ok(ReadReply::Found(found)) = replies.try_recv() else { panic!() };
        found.len()
    };
    let [first, second, third] = [chain(0, 6), chain(1000, 6), chain(2000, 7)];
    keep(&first, 10);
    keep(&second, 20);
    keep(&chain(0, 4), 30);
    // An older request, which ends only now, makes nothing older.
    keep(&chain(0, 4), 5);
    keep(&third, 40);
    assert_eq!([&first, &second, &third].map(pages_found), [4, 4, 7]);

    let too_long = chain(3000, 41);
    keep(&too_long, 50);
    assert!((15..=16).contains(&pages_found(&too_long)));
    assert!(list(folder.path()).unwrap()[0].bytes <= 16 * 4096);
}
