//! The faults, a few at a time.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::simulation::millis;
use crate::simulation::world::{EXECUTORS, World};

/// When it returns, everything is up and stays so.
pub async fn rage(world: &World, mut random: Rng) {
    let on_machines =
        (0..EXECUTORS.len()).map(|executor| hit_machine(world, executor, random.fork()));
    let on_machines = join_all(on_machines.collect::<Vec<_>>());
    tokio::join!(
        on_machines,
        hit_harnesses_and_store(world, random.fork()),
        hit_relay(world, random.fork())
    );
    world.weather.has_store_faults.store(false, Relaxed);
}

async fn hit_machine(world: &World, executor: usize, mut random: Rng) {
    let machine = &world.machines[executor];
    let note = |what: &str| world.diary().note(format_args!("e{executor}: {what}"));
    for _ in 0..random.u8(..7) {
        sleep(millis(&mut random, 6000)).await;
        match random.u8(..12) {
            0 | 1 => {
                note("cut, and led to any harness");
                world.route(executor, random.usize(..2));
                world.cut(executor);
            }
            2 => {
                note("silent");
                world.route(executor, random.usize(..2));
                machine.network.go_silent();
            }
            3 => machine.network.set_latency(millis(&mut random, 200)),
            4 => {
                note("unreachable");
                machine.network.route_to(None);
                world.cut(executor);
                sleep(millis(&mut random, 14_000)).await;
                world.route(executor, random.usize(..2));
            }
            5 => {
                let Some(disk) = &machine.disk else { continue };
                note("disk full");
                disk.set_full(true);
                sleep(millis(&mut random, 3000)).await;
                disk.set_full(false);
            }
            6 | 7 => {
                note("its receipts are lost");
                machine.network.lose_receipts();
                sleep(millis(&mut random, 3000)).await;
                world.route(executor, random.usize(..2));
                world.cut(executor);
            }
            8 => {
                // What is on its way still reaches the sdk, and waits there for the agent.
                note("frozen");
                machine.is_frozen.send_replace(true);
                machine.network.route_to(None);
                machine.network.lose_receipts();
                sleep(millis(&mut random, 16_000)).await;
                machine.is_frozen.send_replace(false);
                world.route(executor, random.usize(..2));
            }
            9 if world.facts.is_some() => {
                note("stopped in good order");
                world.stop_executor(executor).await;
                sleep(millis(&mut random, 3000)).await;
                world.start_executor(executor, &mut random);
            }
            _ => {
                note("killed");
                world.kill_executor(executor).await;
                let longest = [1000, 14_000][random.usize(..2)];
                sleep(millis(&mut random, longest)).await;
                world.start_executor(executor, &mut random);
            }
        }
    }
}

async fn hit_relay(world: &World, mut random: Rng) {
    for _ in 0..random.u8(..8) {
        world.store().post_office().set_latency(millis(&mut random, 300));
        sleep(millis(&mut random, 6000)).await;
        world.diary().note("the relay is cut");
        world.store().post_office().cut(random.usize(..2));
    }
}

async fn hit_harnesses_and_store(world: &World, mut random: Rng) {
    for _ in 0..random.u8(..4) {
        sleep(millis(&mut random, 10_000)).await;
        if random.u8(..3) == 0 {
            world.diary().note("the store takes no writes");
            world.weather.is_store_read_only.store(true, Relaxed);
            sleep(millis(&mut random, 14_000)).await;
            world.weather.is_store_read_only.store(false, Relaxed);
            continue;
        }
        let number = random.usize(..2);
        world.diary().note(format_args!("harness {number}: killed"));
        let is_led_there = |at: &usize| *world.machines[*at].route.lock().unwrap() == number;
        for executor in (0..EXECUTORS.len()).filter(is_led_there) {
            world.cut(executor);
            world.route(executor, random.usize(..2));
        }
        world.harness(number).shutdown().await;
        sleep(millis(&mut random, 3000)).await;
        world.replace_harness(number);
        for at in (0..EXECUTORS.len()).filter(is_led_there) {
            world.route(at, number);
        }
    }
}
