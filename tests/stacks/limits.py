"""The tests that `--stack` deselects, by the reason for which they fail with plain `.to` too.

A test is named by its function, by `[` and the start of a case's id, or by both.
Each stack's own test file shows the limits of its `.to` with none of our code.
"""

import re

_VULKAN = {
    "torchvulkan lacks the fused cells of LSTM and GRU": "test_an_rnn_keeps_its_weights",
}
_TORCHADA = {
    "a lazy parameter refuses torchada's wrapper of Tensor.to": """
        test_a_lazy_module_materialises_on_the_device""",
    "torchada's Tensor.to needs torch.device to be a class": "[a_function",
    "transformers' GPT-2 does not import, as the stub has no torch.musa.CUDAGraph": """
        test_gpt2_moved_half_way_through_training test_from_pretrained_ends_on_the_device""",
}
_TORCHAX = {
    "no gradient reaches a tensor that was moved": """
        test_gradients_flow_back_through_a_move test_training_goes_on_as_if_nothing_had_moved
        test_a_parameter_keeps_its_class_attributes_and_hooks
        test_an_optimizer_alone_moves_only_its_state""",
    "64-bit numbers become 32-bit ones": """
        test_a_pipeline_that_takes_a_dtype_decides_what_bears_it test_dtype_casts_real_floats_only
        test_dtype_leaves_a_modules_complex_and_integer_tensors
        test_a_round_trip_changes_nothing_and_leaves_nothing_behind
        [every_dtype_and_shape [struct_sequence [state_dict-""",
    "a tensor becomes one of torchax's class, without its attributes": """
        test_a_module_moves_in_place_with_all_that_it_owns
        test_a_subclass_takes_its_attributes_along [tensor- [tensor_subclass""",
    "tensors show no shared storage, by which to tell ties or a new parameter's source": """
        test_a_checkpoint_is_no_larger_than_on_the_cpu test_extra_state_inside_one_is_tied_too
        test_keeping_the_dtype_of_one_name_keeps_the_tie
        test_a_parameter_converted_from_an_old_one_stands_for_it
        test_a_parameter_copied_from_an_old_one_stands_for_it
        test_a_childs_to_that_wraps_its_weights_anew_keeps_their_gradients
        test_torchs_other_ways_to_convert_keep_parameters_too[overwrite-in_its_to""",
    "tensors show no shared storage, so a view becomes a copy": """
        test_views_of_a_weight_see_later_writes test_a_view_is_not_copied_and_comes_back_as_a_view
        test_gradients_flow_through_a_view_that_has_them test_views_of_an_attribute_keep_its_dtype
        test_a_buffers_views_and_second_name_follow_it""",
    "a parameter's .data cannot be written to": """
        test_a_copy_taken_before_the_move_shares_no_memory
        test_a_childs_to_casts_nothing_since_torch_would_not_call_it
        test_a_converted_parameter_that_is_then_changed_is_not_tied_again""",
    "a tensor cannot be deep-copied": """
        test_a_state_dict_moves_as_its_optimizer_does test_the_class_stays_itself
        test_a_copied_part_keeps_its_dtype_and_skipped_keys""",
    "a copy never reaches the dispatch mode that is to make it fail": """
        test_a_failure_at_each_copy_in_turn
        test_a_programs_own_handler_gets_the_signal_between_tensors""",
    "type_as casts in place, unseen by torch": """
        test_keep_dtype_holds_however_a_modules_own_to_casts[None-type_as
        test_keep_dtype_holds_however_a_modules_own_to_casts[dtype1-type_as""",
    "layouts are ignored": "test_keep_dtype_holds_through_a_to_that_asks_for_a_memory_format",
    "a conjugate view cannot move": "test_different_views_of_one_storage_keep_their_own_values",
    "a lazy module cannot move": "test_a_lazy_module_materialises_on_the_device",
    "no module moves under inference_mode": "test_under_inference_mode_and_autocast",
    "nothing moves on another thread": "test_a_model_moves_on_another_thread",
    "to_empty fails": "test_a_to_may_give_a_module_with_gradients_on_meta_its_memory",
    "a sequence cannot be packed": "[packed_sequence",
    "torchax needs torch.device to be a class": "[a_function",
}
LIMITS = {"vulkan": _VULKAN, "torchada": _TORCHADA, "torchax": _TORCHAX}


def limit_of(stack, device, test_name):
    function, _, case = re.sub(f"{device}-?", "", test_name).replace(" ", "_").partition("[")
    for reason, tests in LIMITS[stack].items():
        for listed, _, start in (test.partition("[") for test in tests.split()):
            if listed in (function, "") and case.startswith(start):
                return reason
    return None
