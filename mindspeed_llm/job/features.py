"""Which of Megatron's settings only tune a feature, and so have no effect while it is off.

A setting belongs to one feature at most. Where in doubt, it belongs to none, or its feature counts as on: the note
that it has no effect must be true.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from mindspeed_llm.job.allow_list import names

_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")


@dataclass(frozen=True)
class Feature:
    """
    Attributes:
        switch: Completes "... have no effect without".
        is_on: Takes the arguments once they have the architecture and our defaults, before Megatron validates them.
    """

    switch: str
    is_on: Callable[[Namespace], object]
    settings: frozenset[str]


def _never(args: Namespace) -> bool:
    return False


def _has_rope(args: Namespace) -> bool:
    return args.multi_latent_attention or args.position_embedding_type in ("rope", "yarn")


def _has_plain_yarn(args: Namespace) -> bool:
    return args.position_embedding_type == "yarn"


def _has_latent_yarn(args: Namespace) -> bool:
    return args.multi_latent_attention and args.rope_type != "rope"  # For MLA, None means YaRN.


def _is_gated(args: Namespace) -> bool:
    return args.swiglu or args.quick_geglu or args.activation == "gated_gelu_tanh"


def _has_shared_experts(args: Namespace) -> bool:
    return bool(args.num_experts and args.moe_shared_expert_intermediate_size)


def _recomputes(args: Namespace) -> bool:
    # Megatron turns the last two into a granularity, but only later.
    return any(
        vars(args).get(name) for name in ("recompute_granularity", "recompute_activations", "moe_layer_recompute")
    )


FEATURES: tuple[Feature, ...] = (
    # Attention and positions
    Feature("--group-query-attention", lambda args: args.group_query_attention, names("num_query_groups")),
    Feature("--window-size", lambda args: args.window_size, names("window_attn_skip_freq")),
    Feature(
        "--multi-latent-attention",
        lambda args: args.multi_latent_attention,
        names(
            """
            q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim attention_latent_norm_epsilon rope_type
            cache_mla_latents
            """
        ),
    ),
    Feature(
        "attention other than MLA", lambda args: not args.multi_latent_attention or args.use_mup, names("kv_channels")
    ),
    Feature(
        "RoPE",
        _has_rope,
        names("rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling"),
    ),
    Feature(
        "RoPE outside MLA", lambda args: _has_rope(args) and not args.multi_latent_attention, names("no_rope_freq")
    ),
    Feature("--use-rope-scaling", lambda args: args.use_rope_scaling, names("rope_scaling_factor")),
    Feature("YaRN", lambda args: _has_plain_yarn(args) or _has_latent_yarn(args), names("mscale")),
    # MLA scales its softmax by these, whatever its --rope-type
    Feature(
        "YaRN or MLA",
        lambda args: _has_plain_yarn(args) or args.multi_latent_attention,
        names("rotary_scaling_factor mscale_all_dim"),
    ),
    Feature(
        "--position-embedding-type yarn",
        _has_plain_yarn,
        names(
            """
            yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int
            """
        ),
    ),
    Feature("MLA with --rope-type yarn", _has_latent_yarn, names("original_max_position_embeddings")),
    # The rest of the model
    Feature("a gated activation, such as --swiglu", _is_gated, names("glu_linear_offset activation_func_clamp_value")),
    Feature("--squared-relu", lambda args: args.squared_relu, names("use_fused_weighted_squared_relu")),
    Feature(
        "--use-mup",
        lambda args: args.use_mup,
        names(
            """
            mup_width_mult mup_base_hidden_size mup_embedding_mult mup_output_mult mup_base_head_dim
            mup_attn_scale_power
            """
        ),
    ),
    # MoE
    Feature(
        "experts with a gated activation",
        lambda args: args.num_experts and _is_gated(args),
        names("moe_mlp_glu_interleave_size"),
    ),
    Feature(
        "shared experts",
        _has_shared_experts,
        names("moe_shared_expert_gate moe_shared_expert_overlap use_grouped_gemm_for_shared_expert"),
    ),
    Feature(
        "--use-grouped-gemm-for-shared-expert",
        lambda args: _has_shared_experts(args) and args.use_grouped_gemm_for_shared_expert,
        names("moe_shared_expert_glu_interleave_size"),
    ),
    Feature(
        "a router that scores by softmax",
        lambda args: args.num_experts and args.moe_router_score_function == "softmax",
        names("moe_router_pre_softmax"),
    ),
    Feature(
        "a router with --moe-router-group-topk",
        lambda args: args.num_experts and args.moe_router_group_topk,
        names("moe_router_num_groups"),
    ),
    Feature(
        "a router with --moe-router-enable-expert-bias",
        lambda args: args.num_experts and args.moe_router_enable_expert_bias,
        names("moe_router_bias_update_rate"),
    ),
    Feature(
        "quantile balancing",
        lambda args: args.num_experts and "quantile_balancing" in args.moe_router_load_balancing_type,
        names(
            """
            moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope moe_router_qb_num_bins
            """
        ),
    ),
    Feature(
        "a router with --moe-expert-capacity-factor",
        lambda args: args.num_experts and args.moe_expert_capacity_factor is not None,
        names("moe_token_drop_policy moe_pad_expert_input_to_capacity"),
    ),
    Feature(
        "--moe-token-dispatcher-type flex",
        lambda args: args.moe_token_dispatcher_type == "flex",
        names(
            """
            moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_deepep_num_sms
            moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_num_sms moe_hybridep_num_blocks_permute
            moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms_preprocessing moe_hybridep_routing_map_mode
            moe_permute_fusion_into_hybridep moe_ncclep_zero_copy moe_dispatch_fwd_dtype moe_combine_bwd_dtype
            """
        ),
    ),
    Feature(
        "--moe-paged-stash",
        lambda args: args.moe_paged_stash,
        names(
            """
            moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_buffer_size_factor_cpu
            """
        ),
    ),
    Feature(
        "--moe-routing-trace-path",
        lambda args: args.moe_routing_trace_path,
        names(
            """
            moe_routing_trace_max_training_iters moe_routing_trace_capture_logits
            moe_routing_trace_capture_hidden_states moe_routing_trace_dump_weights
            """
        ),
    ),
    Feature(
        "--num-experts",
        lambda args: args.num_experts,
        names(
            """
            moe_layer_freq moe_ffn_hidden_size moe_latent_size moe_use_norm_before_up_proj moe_apply_probs_on_input
            moe_shared_expert_intermediate_size moe_router_topk moe_router_topk_scaling_factor moe_router_group_topk
            moe_router_score_function moe_router_enable_expert_bias moe_router_dtype moe_router_force_load_balancing
            moe_router_force_biased moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff
            moe_input_jitter_eps moe_expert_capacity_factor moe_token_dispatcher_type moe_grouped_gemm
            moe_per_layer_logging moe_enable_routing_replay moe_router_aux_loss_fusion
            """
        ),
    ),
    # Optimizers and schedules
    Feature("training", lambda args: not args.skip_train, names("overlap_moe_expert_parallel_comm")),
    # The other optimizers may leave some parameters to Adam
    Feature("--optimizer adam", lambda args: args.optimizer != "sgd", names("adam_beta1 adam_beta2 adam_eps")),
    Feature("--optimizer sgd", lambda args: args.optimizer == "sgd", names("sgd_momentum")),
    Feature(
        "--optimizer muon",
        lambda args: args.optimizer not in ("adam", "sgd"),
        names(
            """
            muon_momentum muon_split_qkv muon_split_qkv_per_head muon_split_mla_qkv muon_nesterov muon_scale_mode
            muon_fp32_matmul_prec muon_coefficient_type muon_num_ns_steps muon_tp_mode muon_ns_batch_size muon_use_syrk
            muon_concurrent_groups muon_extra_scale_factor muon_scalar_optimizer moe_router_skip_muon
            """
        ),
    ),
    Feature(
        "--optimizer lion",
        lambda args: "lion" in (args.optimizer, args.muon_scalar_optimizer),
        names("lion_beta1 lion_beta2"),
    ),
    Feature("--qk-clip", lambda args: args.qk_clip, names("qk_clip_alpha qk_clip_threshold")),
    Feature(
        "--optimizer-cpu-offload",
        lambda args: args.optimizer_cpu_offload,
        names(
            """
            optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_grads
            pin_cpu_params
            """
        ),
    ),
    Feature(
        "--lr-decay-style WSD",
        lambda args: args.lr_decay_style == "WSD",
        names("lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples"),
    ),
    Feature(
        "a warm-up of the learning rate",
        lambda args: args.lr_warmup_iters or args.lr_warmup_samples or args.lr_warmup_fraction,
        names("lr_warmup_init"),
    ),
    Feature(
        "--step-lr-rescale-schedule",
        lambda args: args.step_lr_rescale_schedule,
        names("step_lr_rescale_warmup_samples"),
    ),
    Feature("--decoupled-lr", lambda args: args.decoupled_lr is not None, names("decoupled_min_lr")),
    # Precision
    Feature("--fp16", lambda args: args.fp16, names("initial_loss_scale min_loss_scale loss_scale_window hysteresis")),
    Feature(
        "--fp8-format",
        lambda args: args.fp8,
        names("fp8_margin fp8_interval fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad"),
    ),
    Feature(
        "--first-last-layers-bf16",
        lambda args: args.first_last_layers_bf16,
        names("num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"),
    ),
    Feature(
        "--use-precision-aware-optimizer",
        lambda args: args.use_precision_aware_optimizer,
        names("main_params_dtype exp_avg_dtype exp_avg_sq_dtype"),
    ),
    # Parallelism
    Feature("tensor parallelism", lambda args: args.tensor_model_parallel_size > 1, names("sequence_parallel")),
    Feature(
        "pipeline parallelism",
        lambda args: args.pipeline_model_parallel_size > 1,
        names("use_ring_exchange_p2p overlap_p2p_comm_warmup_flush overlap_p2p_comm"),
    ),
    Feature("context parallelism", lambda args: args.context_parallel_size > 1, names("cp_comm_type")),
    Feature(
        "--tp-comm-overlap",
        lambda args: args.tp_comm_overlap,
        names(
            """
            tp_comm_bulk_wgrad tp_comm_bulk_dgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad
            tp_comm_split_ag tp_comm_split_rs tp_comm_bootstrap_backend tp_comm_overlap_cfg
            """
        ),
    ),
    Feature("--use-torch-fsdp2", lambda args: args.use_torch_fsdp2, names("torch_fsdp2_reshard_after_forward")),
    Feature(
        "--use-megatron-fsdp",
        lambda args: args.use_megatron_fsdp,
        names(
            """
            megatron_fsdp_version megatron_fsdp_main_params_dtype megatron_fsdp_main_grads_dtype
            megatron_fsdp_grad_comm_dtype megatron_fsdp_padded_shards megatron_fsdp_enable_fine_grained_param_gather
            megatron_fsdp_max_pool_double_buffer fsdp_manual_registration fsdp_double_buffer
            fsdp_db_use_persist_buf_on_alloc_fail data_parallel_sharding_strategy expert_data_parallel_sharding_strategy
            outer_dp_sharding_strategy expert_outer_dp_sharding_strategy hfsdp_param_gather_overlap
            enable_full_sharding_in_hsdp overlap_outer_communication suggested_communication_unit_size
            keep_fp8_transpose_cache
            """
        ),
    ),
    Feature("--use-nccl-ub", lambda args: args.nccl_ub, names("disable_symmetric_registration")),
    # Memory and kernels
    Feature("--recompute-granularity", _recomputes, names("recompute_method recompute_num_layers recompute_modules")),
    Feature(
        "--fine-grained-activation-offloading",
        lambda args: args.fine_grained_activation_offloading,
        names(
            """
            min_offloaded_tensor_size delta_offload_bytes_across_pp_ranks activation_offload_fraction
            fine_grained_offloading_max_inflight_offloads fine_grained_offloading_buffer_size_gib
            delay_offload_until_cuda_graph
            """
        ),
    ),
    Feature(
        "--cpu-offloading-num-layers",
        lambda args: args.cpu_offloading_num_layers,
        names("cpu_offloading_retain_pinned_cpu_buffers"),
    ),
    Feature("--manual-gc", lambda args: args.manual_gc, names("manual_gc_interval manual_gc_eval")),
    Feature(
        "--cross-entropy-loss-fusion", lambda args: args.cross_entropy_loss_fusion, names("cross_entropy_fusion_impl")
    ),
    Feature(
        "--transformer-impl transformer_engine",
        lambda args: args.transformer_impl != "local" or args.spec,
        names("flash_attention_version fused_residual_rmsnorm use_grouped_gemm_for_dense_mlp symmetric_ar_type"),
    ),
    Feature(
        "Megatron's CUDA graphs",
        lambda args: args.optimizer_cuda_graph,
        names("cuda_graph_warmup_steps cuda_graph_pair_hybrid_layers cuda_graph_thd_max_packed_sequences"),
    ),
    # Data and tokenizers
    Feature("--dataloader-type cyclic", lambda args: args.dataloader_type == "cyclic", names("data_sharding")),
    Feature("--num-workers", lambda args: args.num_workers, names("persistent_workers")),
    Feature(
        "--tokenizer-type NullTokenizer",
        lambda args: args.tokenizer_type == "NullTokenizer",
        names("null_tokenizer_eod_id null_tokenizer_pad_id"),
    ),
    Feature(
        "--tokenizer-type TikTokenizer",
        lambda args: args.tokenizer_type == "TikTokenizer",
        names("tiktoken_pattern tiktoken_num_special_tokens"),
    ),
    Feature(
        "--tokenizer-type SFTTokenizer",
        lambda args: args.tokenizer_type == "SFTTokenizer",
        names("sft_tokenizer_prompt_format"),
    ),
    Feature(
        "a SentencePiece tokenizer",
        lambda args: args.tokenizer_type in _SENTENCEPIECE,
        names("tokenizer_sentencepiece_legacy tokenizer_sentencepiece_ignore_extra_whitespaces"),
    ),
    Feature(
        "a Hugging Face, GPT-2 or BERT tokenizer",
        lambda args: args.tokenizer_type not in (*_SENTENCEPIECE, "TikTokenizer", "NullTokenizer"),
        names("vocab_file merge_file tokenizer_hf_no_use_fast"),
    ),
    # Saving, validating and logging
    Feature(
        "--save",
        lambda args: args.save or args.ckpt_convert_format,
        names(
            """
            save_interval save_retain_interval no_save_optim no_save_rng save_tokenizer_assets
            ckpt_assume_constant_structure ckpt_fully_parallel_save ckpt_fully_parallel_save_process_group
            dist_ckpt_workers use_persistent_ckpt_worker async_ckpt_cpu_priority async_ckpt_io_priority
            async_ckpt_use_cpu_shm async_write_results_mp_mode
            """
        ),
    ),
    Feature("--ckpt-convert-format", lambda args: args.ckpt_convert_format, names("ckpt_convert_save")),
    Feature(
        "--use-checkpoint-args",
        lambda args: args.use_checkpoint_args,
        names("use_mp_args_from_checkpoint_args use_tokenizer_model_from_checkpoint_args"),
    ),
    Feature("--eval-interval", lambda args: args.eval_interval, names("start_eval_at_iter")),
    Feature(
        "--tensorboard-dir",
        lambda args: args.tensorboard_dir or args.wandb_project,
        names(
            """
            tensorboard_log_interval tensorboard_queue_size log_timers_to_tensorboard log_loss_scale_to_tensorboard
            log_validation_ppl_to_tensorboard log_memory_to_tensorboard log_world_size_to_tensorboard
            """
        ),
    ),
    Feature(
        "--wandb-project",
        lambda args: args.wandb_project or "wandb" in (vars(args).get("report_to") or ()),
        names("wandb_exp_name wandb_save_dir wandb_entity wandb_run_id"),
    ),
    Feature(
        "--profile",
        lambda args: args.profile,
        names(
            """
            profile_step_start profile_step_end use_pytorch_profiler pytorch_profiler_collect_shapes
            pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra record_shapes nvtx_ranges
            """
        ),
    ),
    Feature(
        "--profile or --record-memory-history",
        lambda args: args.profile or args.record_memory_history,
        names("profile_ranks"),
    ),
    Feature("--record-memory-history", lambda args: args.record_memory_history, names("memory_snapshot_path")),
    Feature(
        "--log-straggler",
        lambda args: args.log_straggler,
        names("straggler_ctrlr_port straggler_minmax_count disable_straggler_on_startup"),
    ),
    Feature("--check-for-spiky-loss", lambda args: args.check_for_spiky_loss, names("spiky_loss_factor")),
    Feature("--adlr-autoresume", lambda args: args.adlr_autoresume, names("adlr_autoresume_interval")),
    Feature("--enable-ft-package", lambda args: args.enable_ft_package, names("calc_ft_timeouts ft_num_warmup_iters")),
    Feature(
        "ranks to inject faults on",
        lambda args: args.fault_injector_ranks is not None or args.fault_injector_num_ranks is not None,
        names(
            """
            fault_injector_fault_types fault_injector_fault_probabilities fault_injector_fault_delay
            fault_injector_delay_start_iteration fault_injector_mtti_seconds fault_injector_offset_seconds
            fault_injector_seed
            """
        ),
    ),
    # What we refuse to switch on, or never build
    Feature(
        "a BERT model",
        _never,
        names("bert_binary_head bert_embedder_type output_bert_embeddings mask_prob short_seq_prob sample_rate"),
    ),
    Feature(
        "a vision model",
        _never,
        names(
            """
            num_classes img_h img_w num_channels patch_dim classes_fraction data_per_class_fraction vision_pretraining
            vision_pretraining_type vision_backbone_type swin_backbone_type mask_type mask_factor iter_per_epoch
            dino_local_img_size dino_local_crops_number dino_head_hidden_size dino_bottleneck_size
            dino_freeze_last_layer dino_norm_last_layer dino_warmup_teacher_temp dino_teacher_temp
            dino_warmup_teacher_temp_epochs
            """
        ),
    ),
    Feature("relative positions", _never, names("relative_attention_num_buckets relative_attention_max_distance")),
    Feature("multimodal RoPE", _never, names("mrope_section")),
    Feature(
        "sparse attention",
        _never,
        names(
            """
            dsa_indexer_mode dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_topk_freq
            dsa_indexer_skip_topk_offset dsa_fwd_use_dense_attn dsa_reset_indexer_on_load dsa_indexer_loss_coeff
            dsa_indexer_use_sparse_loss dsa_kernel_backend dsa_indexer_rope_interleaved dsa_indexer_rotate_activation
            dsa_indexer_scoring_relu dsa_indexer_qk_proj_use_quantization dsa_indexer_k_norm_epsilon
            dsa_indexer_k_norm_fp32 dsa_indexer_weights_proj_use_quantization dsa_indexer_weights_proj_output_dtype
            dsa_indexer_kpool dsa_indexer_kpool_use_quantization dsa_indexer_kpool_always_select_tail csa_window_size
            csa_compress_rotary_base csa_dense_mode csa_compress_ratios output_projection_groups
            output_projection_lora_rank
            """
        ),
    ),
    Feature(
        "linear attention",
        _never,
        names(
            """
            linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
            linear_cp_mode linear_cp_layout linear_attention_freq gdn_kernel_backend gdn_pre_gated_delta_rule_fusion
            gdn_gated_output_norm_fusion gdn_conv_pad_alignment gdp_num_householder gdp_g_clamp_value gdp_cutedsl_kernel
            gdp_num_chunk_states_to_recompute
            """
        ),
    ),
    Feature(
        "a Mamba or hybrid model",
        _never,
        names(
            """
            mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads use_mamba_mem_eff_path mamba_kernel_backend
            mamba_training_ssm_states_dtype mamba_replay_ssm mamba_replay_buffer_len mamba_inference_conv_states_dtype
            mamba_inference_ssm_states_dtype rmsnorm_impl
            """
        ),
    ),
    Feature("--mtp-num-layers", lambda args: args.mtp_num_layers, names("mtp_loss_scaling_factor")),
    Feature("Megatron's own MTP layers", _never, names("keep_mtp_in_bf16")),
    Feature("shortcut MoE", _never, names("moe_shortcut_post_norm moe_shortcut_disable_mtp moe_shortcut_parallel")),
    Feature("upcycling", _never, names("moe_upcycling_granularity")),
    Feature("several residual streams", _never, names("residual_stream_recompute_num_layers")),
    Feature(
        "sharded weights in tensor parallelism",
        _never,
        names(
            """
            gtp_remat_nccl_ub gtp_expert_remat_nccl_ub gtp_remat_opt_in_modules
            gtp_remat_reduce_scatter_with_fp32_accumulation
            """
        ),
    ),
    Feature("deferred gradients of the embedding", _never, names("wgrad_deferral_limit")),
    Feature(
        "batch-invariant kernels",
        _never,
        names("batch_invariant_backend batch_invariant_collective batch_invariant_peer_tp_size"),
    ),
    Feature("the Kitchen extension", _never, names("use_kitchen_attention")),
    Feature("dynamic context parallelism", _never, names("min_dynamic_context_parallel_size")),
    Feature(
        "Megatron's own SFT and variable-length data sets",
        _never,
        names("sft_loss_log_mode sft_mock_dataset_config_json varlen_sbhd_validation varlen_mock_dataset_config_json"),
    ),
    Feature("several validation sets", _never, names("validation_set_names")),
    Feature("local checkpoints", _never, names("replication replication_jump replication_factor")),
    Feature(
        "in-process restarts",
        _never,
        names(
            """
            inprocess_max_iterations inprocess_monitor_thread_interval inprocess_monitor_process_interval
            inprocess_progress_watchdog_interval inprocess_heartbeat_interval inprocess_soft_timeout
            inprocess_hard_timeout inprocess_heartbeat_timeout inprocess_barrier_timeout inprocess_completion_timeout
            inprocess_last_call_wait inprocess_termination_grace_time inprocess_granularity inprocess_active_world_size
            inprocess_empty_cuda_cache
            """
        ),
    ),
    Feature(
        "Megatron's reinforcement learning",
        _never,
        names(
            """
            rl_rollout_only rl_prompts_per_eval rl_generation_lag
            rl_max_inflight_requests rl_submission_granularity rl_consumption_granularity rl_durable_rollout_bank
            rl_rollout_bank_dir rl_rollout_bank_max_bytes grpo_prompts_per_step grpo_group_size grpo_iterations
            grpo_clamp_eps_lower grpo_clamp_eps_upper grpo_kl_beta
            grpo_entropy_term_weight grpo_filter_groups_with_same_reward langrl_env_config
            rl_default_temperature rl_default_top_p rl_default_top_k rl_offload_optimizer_during_inference
            rl_partial_rollouts rl_inference_logprobs_is_correction rl_importance_sampling_truncation_coef
            rl_use_sequence_packing rl_sequence_packing_max_sequences_per_bin rl_sequence_packing_algo
            rl_training_cuda_graphs rl_inference_tensor_model_parallel_size rl_inference_pipeline_model_parallel_size
            rl_inference_expert_model_parallel_size rl_inference_expert_tensor_model_parallel_size
            rl_inference_model_unified_memory_level rl_offload_inference_model_weights refit_method
            refit_execution_batch_bytes rl_verify_model_weights_swap rl_skip_bos_token rl_profile rl_profile_dir
            rl_inference_parsers
            """
        ),
    ),
    Feature(
        "Megatron's inference engines",
        _never,
        names(
            """
            inference_shortcut_moe_overlap inference_batch_times_seqlen_threshold max_tokens_to_oom
            use_legacy_static_engine inference_max_requests inference_max_seq_length inference_dynamic_batching
            inference_dynamic_batching_buffer_size_gb inference_dynamic_batching_paused_buffer_size_gb
            inference_dynamic_batching_mamba_memory_ratio inference_dynamic_batching_block_size
            inference_dynamic_batching_max_requests inference_dynamic_batching_max_tokens
            inference_dynamic_batching_num_cuda_graphs inference_dynamic_batching_track_paused_request_events
            inference_dynamic_batching_track_generated_token_events decode_only_cuda_graphs
            inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens
            inference_dynamic_batching_unified_memory_level kv_cache_management_mode static_kv_memory_pointers
            enable_chunked_prefill num_speculative_tokens inference_dynamic_batching_enable_prefix_caching
            inference_dynamic_batching_prefix_caching_eviction_policy
            inference_dynamic_batching_prefix_caching_coordinator_policy
            inference_dynamic_batching_prefix_caching_routing_alpha inference_dynamic_batching_prefix_cache_ttl_seconds
            inference_dynamic_batching_media_cache_coordinator_policy
            inference_dynamic_batching_media_cache_routing_weight
            inference_dynamic_batching_vision_embedding_cache_max_bytes
            inference_dynamic_batching_allow_stale_multimodal_embeddings
            inference_dynamic_batching_prefix_caching_mamba_gb inference_dynamic_batching_cuda_graph_mixed_prefill_count
            inference_dynamic_batching_cuda_graph_sizing_distribution inference_dynamic_batching_sampling_backend
            offset_sampling_seed_by_dp_rank inference_dynamic_batching_async_sched_mode inference_gc_mode
            inference_dynamic_batching_logprobs_mode inference_logging_step_interval inference_text_gen_server_logging
            inference_wandb_logging inference_coordinator_port host coordinator_host
            inference_use_synchronous_zmq_collectives inference_shards disagg_kv_transport_backend
            inference_cuda_graph_scope inference_disable_triton_nvls_kernels inference_grouped_gemm_backend
            inference_moe_disable_fused_quant_kernels inference_moe_router_backend
            inference_flashinfer_mxfp8_token_capacity inference_moe_nvfp4_recipe inference_moe_token_dispatcher_type
            flash_decode mlp_chunks_for_prefill nccl_all_reduce_for_prefill moe_pad_experts_for_cuda_graph_inference
            """
        ),
    ),
)
TUNING = frozenset[str]().union(*(each.settings for each in FEATURES))
