//! A small contract with one of everything, and a change for each rule of the diff.

use serde_json::{Value, json};

use crate::codegen::contract::Contract;

fn object(required: &[&str], properties: Value) -> Value {
    json!({"type": "object", "required": required, "properties": properties})
}

fn variant(tag: &str) -> Value {
    object(
        &["kind"],
        json!({"kind": {"type": "string", "const": tag}, "size": {"type": "integer"}}),
    )
}

fn local(name: &str) -> Value {
    json!({"$ref": format!("#/$defs/{name}")})
}

fn shop(name: &str) -> Value {
    json!({"$ref": format!("schemas/shop.json#/$defs/{name}")})
}

fn method(name: &str, direction: &str, since: &str, params: Value) -> Value {
    json!({"name": name, "x-bma-direction": direction, "x-bma-kind": "request", "x-bma-channel": "control",
        "x-bma-since": since, "params": params, "errors": [],
        "result": {"name": "Receipt", "schema": shop("Receipt")}})
}

pub(crate) const ORDER: &str = "/shop/$defs/Order";

/// The harness sends `order.place` with an `Order`, and the executor answers with a `Receipt`.
pub(crate) fn sample() -> Contract {
    let order = json!([{"name": "order", "required": true, "schema": shop("Order")}]);
    let work = json!([
        {"name": "tool", "required": true, "schema": {"type": "string"}},
        {"name": "input", "required": true, "schema": {"type": "object"}},
    ]);
    let mut closed = object(&[], json!({"only": {"type": "boolean"}}));
    closed["additionalProperties"] = false.into();
    let contract = json!({
        "catalog": {
            "openrpc": "1.2.6",
            "info": {"title": "Shop", "version": "1.0.0"},
            "methods": [
                method("order.place", "harness-to-executor", "bma.executor.v1", order),
                method("order.report", "executor-to-harness", "bma.executor.v1", json!([])),
                method("work.do", "harness-to-executor", "bma.executor.v1.1", work),
            ],
            "components": {"errors": {"Busy": {"code": -32009, "message": "busy"}}},
        },
        "shop": {"$defs": {
            "Capabilities": object(&[], json!({"oven": {"type": "boolean"}, "grill": {"type": "boolean"}})),
            "Order": object(&["id", "count"], json!({
                "id": {"type": "string"},
                "count": {"type": "integer", "maximum": 9},
                "note": {"type": "string"},
                "size": local("Size"),
                "items": {"type": "array", "items": local("Item")},
                "extras": {"type": "object", "additionalProperties": local("Order")},
                "box": local("Closed"),
            })),
            "Size": {"type": "string", "enum": ["small", "large"]},
            "Item": {"oneOf": [local("Bread"), local("Cake")]},
            "Bread": variant("bread"),
            "Cake": variant("cake"),
            "Pie": variant("pie"),
            "Closed": closed,
            "Receipt": object(&["total"], json!({"total": {"type": "integer"}})),
        }},
    });
    Contract(contract).with("/catalog/methods/2/x-bma-capability", "oven".into())
}

/// The rule that an edit breaks, the rule that undoing it breaks, and the edit.
pub(crate) fn changes() -> Vec<(&'static str, &'static str, Value)> {
    let first = |key: &str| format!("/catalog/methods/0/{key}");
    let third = |key: &str| format!("/catalog/methods/2/{key}");
    let member = |path: &str| format!("{ORDER}/properties/{path}");
    let required = format!("{ORDER}/required/-");
    let new_method = method("order.drop", "bidirectional", "bma.executor.v1", json!([]));
    let by_tool = json!({"propertyName": "tool", "param": "input", "mapping": {"bake": "schemas/shop.json#/$defs/Pie"}});
    vec![
        ("method-added", "method-removed", json!({"/catalog/methods/-": new_method})),
        (
            "direction-changed",
            "direction-changed",
            json!({first("x-bma-direction"): "executor-to-harness"}),
        ),
        (
            "kind-changed",
            "kind-changed",
            json!({first("x-bma-kind"): "notification", first("result"): null}),
        ),
        ("channel-changed", "channel-changed", json!({first("x-bma-channel"): "mcp"})),
        ("since-raised", "since-lowered", json!({first("x-bma-since"): "bma.executor.v1.1"})),
        ("gate-added", "gate-removed", json!({first("x-bma-capability"): "oven"})),
        ("gate-changed", "gate-changed", json!({third("x-bma-capability"): "grill"})),
        (
            "discriminator-added",
            "discriminator-removed",
            json!({third("x-bma-params-discriminator"): by_tool}),
        ),
        (
            "error-added",
            "error-removed",
            json!({"/catalog/components/errors/Gone": {"code": -32002, "message": "gone"}}),
        ),
        (
            "error-code-changed",
            "error-code-changed",
            json!({"/catalog/components/errors/Busy/code": -32008}),
        ),
        (
            "method-error-added",
            "method-error-removed",
            json!({first("errors/-"): {"$ref": "#/components/errors/Busy"}}),
        ),
        ("type-added", "type-removed", json!({"/shop/$defs/Tart": variant("tart")})),
        ("type-renamed", "type-renamed", json!({"/shop/$defs/Size/x-rust-name": "Portion"})),
        ("type-changed", "type-changed", json!({member("note/type"): "boolean"})),
        ("tag-changed", "tag-changed", json!({"/shop/$defs/Pie/properties/kind/const": "quiche"})),
        ("rust-changed", "rust-changed", json!({member("note/x-rust-name"): "remark"})),
        ("member-added", "member-removed", json!({member("gift"): {"type": "number"}})),
        (
            "required-member-added",
            "member-removed",
            json!({member("gift"): {"type": "boolean"}, &required: "gift"}),
        ),
        ("member-made-required", "member-made-optional", json!({&required: "note"})),
        ("null-allowed", "null-forbidden", json!({member("note/type"): ["string", "null"]})),
        ("enum-value-added", "enum-value-removed", json!({"/shop/$defs/Size/enum/-": "huge"})),
        ("variant-added", "variant-removed", json!({"/shop/$defs/Item/oneOf/-": local("Pie")})),
        ("enum-imposed", "type-changed", json!({member("note/enum"): ["thanks", "hurry"]})),
        ("pattern-imposed", "bound-loosened", json!({member("id/pattern"): "^o"})),
        ("bound-tightened", "bound-loosened", json!({member("count/maximum"): 5})),
        (
            "member-added-to-closed",
            "member-removed",
            json!({"/shop/$defs/Closed/properties/too": {"type": "string"}}),
        ),
        ("deprecated", "deprecation-lifted", json!({member("note/deprecated"): true})),
        ("unjudged", "unjudged", json!({member("note/contentEncoding"): "base64"})),
    ]
}
