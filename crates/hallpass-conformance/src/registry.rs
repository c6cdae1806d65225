//! The list of scenarios, and the macros that turn it into tests.

/// Defines a `#[test]` named `TOPIC::SCENARIO::STORE` for each scenario and store. The
/// [crate documentation](crate) has an example.
///
/// Each store is written `name: constructor`, where `constructor` is the path of a function that
/// takes no arguments and returns a [`Fixture`](crate::Fixture). A `multi_process` store also runs
/// the scenarios that start, suspend and kill worker processes.
#[macro_export]
macro_rules! test_stores {
    (
        single_process: [$($single:ident: $create_single:path),* $(,)?],
        multi_process: [$($multi:ident: $create_multi:path),* $(,)?] $(,)?
    ) => {
        $crate::__with_scenarios! {
            [$crate::__define_tests]
            {
                [$($single: $create_single,)* $($multi: $create_multi,)*]
                [$($multi: $create_multi,)*]
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __define_tests {
    (@scenario all $topic:ident $scenario:ident { $all:tt $multi_process:tt }) => {
        $crate::__define_tests!(@tests $topic $scenario $all);
    };
    (@scenario multi_process $topic:ident $scenario:ident { $all:tt $multi_process:tt }) => {
        $crate::__define_tests!(@tests $topic $scenario $multi_process);
    };
    (@tests $topic:ident $scenario:ident []) => {};
    (@tests $topic:ident $scenario:ident [$($store:ident: $create_fixture:path,)+]) => {
        mod $scenario {
            #[allow(unused_imports, reason = "a constructor may have an absolute path")]
            use super::*;
            $(#[test]
            fn $store() {
                let test_path = concat!(module_path!(), "::", stringify!($store));
                $crate::registry::$topic::$scenario.run(test_path, $create_fixture);
            })+
        }
    };
    ($stores:tt $($topic:ident { $($scope:ident $lease:ident $scenario:ident,)+ })+) => {
        $(mod $topic {
            #[allow(unused_imports, reason = "a constructor may have an absolute path")]
            use super::*;
            $($crate::__define_tests!(@scenario $scope $topic $scenario $stores);)+
        })+
    };
}

/// Calls the macro `callback` with `arguments` and the list of scenarios. Each row has the stores
/// that run the scenario, its `LeaseLength`, and its function in `scenarios::TOPIC`.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_scenarios {
    ([$($callback:tt)+] $arguments:tt) => {
        $($callback)+! {
            $arguments
            blocking {
                all Default threads_of_several_clients_lose_no_update,
                all Default a_timeout_reports_the_holder_and_a_panic_releases_the_lock,
                all Default nesting_follows_the_thread_or_the_guard,
                all Default a_deadlock_reports_the_call_sites,
                all Default closing_wakes_waiters_and_holders,
                all Default calls_work_inside_a_runtime,
                all Default a_guard_in_a_thread_local_is_released,
                all Short work_that_outlasts_its_lock_is_never_ok,
                multi_process Default a_short_program_leaks_no_lock,
            }
            cancellation {
                all Default an_acquire_can_be_dropped_anywhere,
                all Default a_request_for_three_names_can_be_dropped_anywhere,
                all Default an_upgrade_can_be_dropped_anywhere,
                all Default a_try_can_be_dropped_anywhere,
                all Default scoped_work_can_be_dropped_anywhere,
                all Default a_release_can_be_dropped_anywhere,
                all Default a_waiter_dropped_after_its_grant_releases_the_lock,
                all Default a_cancelled_waiter_does_not_block_the_next,
                all Default aborting_a_holder_frees_the_lock,
                all Default churn_leaves_no_ticket_and_no_task,
            }
            closing {
                all Default close_flushes_releases,
                all Default close_fails_waiters_and_later_requests,
                all Default close_stops_work_before_it_frees_the_lock,
                all Short close_waits_for_the_grace_period,
                all Short a_guard_outlives_its_client_handle,
            }
            deadlocks {
                all Default cycles_between_clients_have_one_victim,
                all Default cycles_within_one_client_have_one_victim,
                all Default an_edge_reports_owners_call_sites_and_modes,
                all Default waiters_outside_a_cycle_are_granted,
                all Default two_cycles_have_a_victim_each,
                all Default a_long_chain_is_no_deadlock,
                all Default a_cycle_among_joined_children_is_found,
                all Default a_permit_wait_deadlocks_only_if_every_holder_is_blocked,
                all Default a_cycle_through_a_waiting_writer_is_resolved_by_reordering,
                all Default a_cycle_through_a_multi_name_waiter_is_resolved_by_reordering,
                all Short a_cycle_that_closes_late_is_found,
                multi_process Default cycles_between_processes_have_one_victim,
            }
            exclusion {
                all Default a_writer_excludes_everyone,
                all Default readers_share_and_exclude_writers,
                all Default contenders_never_overlap_and_tokens_rise,
                all Default two_requests_of_one_task_exclude_each_other,
                all Default a_rejected_try_leaves_no_ticket,
                all Default one_of_many_concurrent_tries_is_granted,
                all Default concurrent_shared_tries_are_all_granted,
                all Default holders_describes_the_holder,
            }
            inspection {
                all Default requests_coalesced_with_the_holder_are_waiters,
                all Default a_long_queue_is_read_completely_and_in_order,
                all Default pages_have_every_name_and_can_be_filtered,
                all Default health_follows_the_client,
                all Short status_has_holders_and_waiters_in_order,
                all Short an_ended_hold_is_not_shown,
                multi_process Short a_blocking_inspector_reads_and_revokes,
            }
            leases {
                all Default a_fixed_lease_out_of_range_is_invalid,
                all Short renewed_work_outlasts_several_leases,
                all Short a_fixed_lease_ends_a_grace_period_before_the_next_grant,
                all Short a_fixed_lease_stops_slow_work,
                all Short a_fixed_lease_counts_from_the_grant,
                all Short a_fixed_lease_can_be_longer_than_max_lease,
                all Short a_fixed_lease_frees_a_leaked_guard,
                all Short a_fixed_lease_does_not_affect_the_clients_other_holds,
                all Short a_late_release_does_not_affect_the_successor,
            }
            names {
                all Default unusual_names_never_interact,
                all Default an_empty_or_oversized_name_is_invalid,
                all Default control_characters_in_a_name_are_escaped,
                all Short namespaces_never_interact,
            }
            nesting {
                all Default a_request_inside_with_re_enters_immediately,
                all Default a_request_through_a_guard_re_enters_immediately,
                all Default a_re_entry_does_not_wait_behind_a_queued_writer,
                all Default a_child_takes_only_the_names_that_are_new,
                all Default unrelated_requests_on_one_task_exclude_each_other,
                all Default spawned_tasks_and_other_clients_are_not_nested,
                all Default joined_children_exclude_each_other,
                all Default joined_readers_share_and_exclude_a_writer,
                all Default a_parent_is_held_until_its_children_are_released,
                all Default a_released_guard_rejects_nested_requests,
                all Default a_request_through_another_guard_re_enters_the_enclosing_with,
                all Short a_child_ends_with_the_fixed_lease_of_its_parent,
            }
            order {
                all Default waiters_of_one_client_are_served_in_order,
                all Default waiters_of_several_clients_are_served_in_order,
                all Default a_reader_does_not_overtake_a_waiting_writer,
                all Default consecutive_readers_are_granted_together,
                all Default a_stream_of_readers_does_not_starve_a_writer,
                all Default a_busy_client_does_not_starve_another,
                all Default a_cancelled_writer_unblocks_the_readers_behind_it,
                all Short waiters_keep_their_positions_for_several_leases,
            }
            permits {
                all Default holders_never_exceed_the_permit_count,
                all Default each_release_grants_the_next_waiter,
                all Default another_count_is_an_error_while_the_name_is_in_use,
                all Default permits_and_locks_exclude_each_other,
                all Default a_child_shares_the_permit_of_its_parent,
                all Default a_count_out_of_range_is_rejected,
                all Short a_fixed_lease_frees_its_own_permit_only,
                multi_process Short a_killed_holder_frees_its_own_permit_only,
            }
            processes {
                multi_process Default eight_processes_lose_no_update,
                multi_process Default kills_during_calls_leave_the_store_consistent,
                multi_process Short a_killed_holder_frees_its_lock,
                multi_process Short a_killed_waiter_does_not_block_the_queue,
                multi_process Short a_dead_reader_does_not_end_the_hold_of_another,
                multi_process Short a_frozen_holder_detects_the_loss_on_resuming,
            }
            revocation {
                all Short a_holder_who_ignores_the_loss_is_released_after_a_lease,
                all Short a_wrong_token_changes_nothing,
                all Short a_token_revokes_one_holder_and_none_revokes_all,
                multi_process Short a_frozen_holder_keeps_the_name_until_its_lease_ends,
            }
            runtimes {
                all Default a_guard_can_be_released_by_another_task,
                all Default a_guard_can_be_dropped_outside_any_runtime,
                all Default a_guard_can_be_dropped_while_its_runtime_shuts_down,
                all Default a_guard_can_outlive_its_runtime,
                all Default a_single_thread_runtime_is_enough,
                all Default locks_work_in_an_axum_handler,
                all Short a_hold_outlives_a_blocked_runtime,
                multi_process Default a_client_outlives_the_runtime_that_connected_it,
                multi_process Short an_idle_runtime_neither_loses_a_lock_nor_keeps_a_dropped_one,
                multi_process Short a_hold_outlives_a_stall_of_the_background_thread,
            }
            scoped {
                all Default the_lock_is_held_during_the_work_and_freed_after,
                all Default an_error_of_the_work_is_kept_and_frees_the_lock,
                all Default a_panic_frees_the_lock,
                all Default cancelling_the_work_frees_the_lock,
                all Default work_never_starts_without_its_lock,
                all Short work_that_ends_in_the_grace_period_is_lost_but_keeps_its_output,
            }
            several_names {
                all Default each_name_is_held_in_its_own_mode,
                all Default each_name_has_its_own_rising_token,
                all Default duplicates_are_merged,
                all Default a_request_at_the_limit_is_served,
                all Default a_request_above_the_limit_is_rejected,
                all Default a_rejected_or_timed_out_request_holds_nothing,
                all Default a_waiting_request_does_not_block_its_free_names,
                all Default after_three_backoffs_a_request_reserves_every_queue,
                all Default steady_traffic_on_each_name_does_not_starve_a_request,
                all Default opposite_orders_do_not_deadlock,
                all Short a_fixed_lease_ends_for_every_name,
            }
            upgrades {
                all Default a_sole_reader_upgrades_before_queued_writers,
                all Default an_upgrade_waits_for_the_other_readers,
                all Default a_try_upgrade_is_busy_only_beside_another_reader,
                all Default of_two_upgraders_exactly_one_fails,
                all Default an_upgrade_that_times_out_keeps_the_shared_lock,
                all Default an_upgrade_covers_every_name_that_is_read,
                all Default a_looping_upgrader_does_not_starve_a_writer,
                all Default a_downgrade_preserves_the_queue_order,
                all Default an_upgrade_can_be_downgraded,
                all Default a_downgrade_is_rejected_while_a_child_exists,
                all Short a_downgrade_admits_readers_and_no_writer,
            }
            waiting {
                all Default a_timeout_reports_the_holder,
                all Default a_wait_of_zero_gets_a_free_lock_and_no_busy_one,
                all Default the_longest_wait_does_not_overflow,
                all Default one_client_waits_on_thousands_of_names,
                all Short a_wait_longer_than_the_lease_ends_with_a_fresh_hold,
            }
        }
    };
}

/// Defines a static for each scenario, so that its body is compiled once, in this crate.
macro_rules! define_statics {
    ({} $($topic:ident { $($scope:ident $lease:ident $scenario:ident,)+ })+) => {
        $(#[allow(non_upper_case_globals, reason = "each static has its scenario's name")]
        pub mod $topic {
            $(pub static $scenario: crate::Scenario = crate::Scenario {
                lease_length: crate::LeaseLength::$lease,
                body: |context| Box::pin(crate::scenarios::$topic::$scenario(context)),
            };)+
        })+
    };
}

__with_scenarios!([define_statics] {});
