// Uses the bindings of the sample contract in every way that a user's program may.
use wire::methods::{Method, OrderPlace};
use wire::stubs::{ExecutorHandler, Refusal};
use wire::types::{Bread, Closed, Item, Order, OrderPlaceParams, Receipt, Size, WorkDoParams};

pub fn order() -> wire::ToExecutor {
    let order = Order::new(2, "o1").with_note("hurry").with_size(Size::Small);
    let order = order.with_items(vec![Bread::new().with_size(1).into()]).with_box(Closed::new());
    assert!(order.clone() == order && OrderPlace::NAME == "order.place");
    wire::ToExecutor::OrderPlace(OrderPlaceParams::new(order))
}

pub fn weigh(item: &Item, size: &Size, work: &WorkDoParams) -> Option<i64> {
    match (item, size) {
        (Item::Bread(Bread { size, .. }), Size::Large) => *size,
        (Item::Cake(cake), _) => cake.size,
        _ => work.input.get("grams")?.as_i64(),
    }
}

pub struct Baker;

impl ExecutorHandler for Baker {
    type Error = Refusal;

    async fn handle_order_place(&self, params: OrderPlaceParams) -> Result<Receipt, Refusal> {
        Ok(Receipt::new(params.order.count))
    }
}
