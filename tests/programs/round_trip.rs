// Prints what the bindings of tests/fixtures/schemas.json get wrong.
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// With a `word`, `text` must come back whole and show it. With none, it must be refused.
fn check<T: Serialize + DeserializeOwned + std::fmt::Debug>(text: &str, word: Option<&str>) {
    let read = serde_json::from_str::<T>(text);
    let is_right = match (&read, word) {
        (Ok(value), Some(word)) => {
            serde_json::to_value(value).unwrap() == text.parse::<Value>().unwrap()
                && format!("{value:?}").contains(word)
        }
        (read, word) => read.is_err() && word.is_none(),
    };
    if !is_right {
        println!("{}: {text} gave {read:?}", std::any::type_name::<T>());
    }
}

/// Trying both variants at each of these levels would never end.
fn ambiguous() {
    let text = format!("{}1{}", r#"{"next":"#.repeat(60), "}".repeat(60));
    check::<wire::types::Chain>(&text, None);
}
